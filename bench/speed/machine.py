"""What the machine code of a kernel asks of an H100."""

import re
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from carnet.kernels import extension
from carnet.kernels.checking import offline
from carnet.kernels.language import cdiv

# Of one multiprocessor. Its registers lie in four banks, and a warp takes them 256 at a time.
BANK_REGISTERS, SHARED_BYTES, WARPS, BLOCKS = 16_384, 233_472, 64, 32
RESERVED_BYTES = 1024  # of shared memory, for each block

Widths = dict[int, int]  # for each number of bits, the instructions that move so many a thread


class Compiled(NamedTuple):
    warps: int
    registers: int
    spilled: int
    shared: int
    blocks_per_sm: int
    product: str  # "wgmma", "mma", or "" without tensor cores
    async_loads: Widths
    loads: Widths
    stores: Widths


def blocks_per_sm(warps: int, registers: int, shared: int) -> int:
    """How many blocks one multiprocessor holds at once."""
    resident = min(WARPS, 4 * (BANK_REGISTERS // (256 * cdiv(32 * registers, 256))))
    return min(BLOCKS, resident // warps, SHARED_BYTES // (shared + RESERVED_BYTES))


def _widths(opcodes: list[str], family: str) -> Widths:
    own = (opcode for opcode in opcodes if opcode.partition(".")[0] == family)
    sized = (re.findall(r"\.[US]?(8|16|64|128)\b", opcode) or [32] for opcode in own)
    return dict(sorted(Counter(int(bits[0]) for bits in sized).items(), reverse=True))


@cache
def describe(compiled: Any) -> Compiled:
    """Summarise Triton's CompiledKernel."""
    opcodes = [instruction.opcode for instruction in offline.machine_code(compiled)]
    families = {opcode.partition(".")[0] for opcode in opcodes}
    warps, taken = compiled.metadata.num_warps, offline.resources(compiled)
    return Compiled(
        warps,
        taken.registers,
        taken.spilled,
        taken.shared,
        blocks_per_sm(warps, taken.registers, taken.shared),
        "wgmma" if "HGMMA" in families else "mma" if "HMMA" in families else "",
        _widths(opcodes, "LDGSTS"),
        _widths(opcodes, "LDG"),
        _widths(opcodes, "STG"),
    )


def extension_stacks() -> list[int]:
    """The bytes that each sm_90 kernel of the extension spills. There are none if it is unbuilt."""
    if not extension.LIBRARY.exists():
        return []
    sections = offline.dump(extension.LIBRARY.read_bytes(), "-res-usage").split("arch = ")
    own = "".join(section for section in sections if section.startswith("sm_90"))
    return [int(size) for size in re.findall(r"STACK:(\d+)", own)]
