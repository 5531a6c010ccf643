"""Finds a race that Triton can compile into an sm_90 kernel (triton-lang/triton#9433).

A wgmma runs in the background until a wait retires its group. If it reads its left operand from
registers, nothing may write them meanwhile, but a pipelined loop may put the next operand there.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from carnet.kernels.checking.offline import Instruction

# Opcodes that read the register in their first place, and those that write the one in their second.
_READ_FIRST = ("BAR", "BRX", "CALL", "NANOSLEEP", "RET", "WARPSYNC")
_WRITE_SECOND = ("ATOM", "LDG", "LOP3", "MATCH", "SHFL")
_MOST_GROUPS = 8  # a wait can leave at most seven running


class Hazard(NamedTuple):
    product: Instruction
    writer: Instruction


def overwritten_operands(code: Sequence[Instruction]) -> list[Hazard]:
    """Each wgmma of `code` with each instruction that may write its operand while it runs."""
    place = {instruction.address: at for at, instruction in enumerate(code)}
    # Before each instruction: the running products that read registers, each with the fewest
    # groups that any path has closed since its start.
    running: dict[int, dict[Instruction, int]] = {0: {}}
    stale, found = {0}, set()
    while stale:
        stale.remove(at := min(stale))
        instruction, before = code[at], running[at]
        if before and (written := _written_quad(instruction)) is not None:
            found |= {Hazard(p, instruction) for p in before if _quad(p.operands[1]) == written}
        after = _advance(before, instruction)
        for following in _successors(instruction, at, place):
            known = running.get(following)
            merged = (known or {}) | {p: min(n, (known or {}).get(p, n)) for p, n in after.items()}
            if merged != known and following < len(code):
                running[following] = merged
                stale.add(following)
    return sorted(found)


def _quad(operand: str) -> int | None:
    """Which four registers `operand` is among. Wide operands are aligned, so none straddles two."""
    register = re.match(r"R(\d+)", operand)
    return int(register[1]) // 4 if register else None


def _written_quad(instruction: Instruction) -> int | None:
    _, _, opcode, operands = instruction
    if opcode.startswith(("HGMMA", *_READ_FIRST)):  # products run in order among themselves
        return None
    return _quad(operands[operands[0].startswith("P") and opcode.startswith(_WRITE_SECOND)])


def _advance(running: dict[Instruction, int], instruction: Instruction) -> dict[Instruction, int]:
    _, guard, opcode, operands = instruction
    if opcode.startswith("WARPGROUP.DEPBAR") and not guard:
        return {p: groups for p, groups in running.items() if groups <= int(operands[1], 16)}
    if opcode.startswith("HGMMA"):
        if _quad(operands[1]) is not None:
            running = running | {instruction: 0}
        if operands[-1] == "gsb0" and not guard:
            return {p: min(groups + 1, _MOST_GROUPS) for p, groups in running.items()}
    return running


def _successors(instruction: Instruction, at: int, place: dict[int, int]) -> list[int]:
    _, guard, opcode, operands = instruction
    jumps = [place[int(operands[-1], 16)]] if opcode.startswith(("BRA", "CALL")) else []
    leaves = opcode in ("BRA", "EXIT") or opcode.startswith("RET")
    return jumps if leaves and not guard and len(operands) == 1 else [*jumps, at + 1]
