"""Compiling kernels for a card that need not be here, and reading their machine code.

This needs a process without TRITON_INTERPRET, and one that will launch no kernel afterwards.
"""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from carnet.kernels import dispatch

_INSTRUCTION = re.compile(r"/\*(\w{4,})\*/ +(?:@(\S+) +)?([\w.]+) *([^;]*?) *;")


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple
    options: dict[str, Any]
    compiled: Any  # Triton's CompiledKernel


class Instruction(NamedTuple):
    address: int
    guard: str  # the predicate that it runs under, or ""
    opcode: str  # with its modifiers, as in LDG.E.128
    operands: tuple[str, ...]


class Resources(NamedTuple):
    registers: int  # of a thread
    spilled: int  # bytes of a thread's stack
    shared: int  # bytes of a block


def target(arch: int) -> None:
    """Make Triton compile for sm_`arch` from now on."""
    card = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: card,
        get_current_device=lambda: arch,  # Triton keeps compiled kernels by device
        get_current_stream=lambda device: None,
    )
    triton.runtime.driver.set_active(driver)


def build(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict[str, Any]) -> Any:
    """The variant of `kernel` that this launch would run on the `target`."""
    return kernel.warmup(*args, grid=grid, **options)


@contextmanager
def compiling(arch: int) -> Iterator[list[Launch]]:
    """Compile each launch for sm_`arch` instead of running it. Tensors may be on the CPU."""
    launches: list[Launch] = []

    def start(kernel: Any, grid: tuple[int, ...], args: tuple, options: dict[str, Any]) -> None:
        launches.append(Launch(kernel, grid, args, options, build(kernel, grid, args, options)))

    target(arch)
    with dispatch.intercepted(start):
        yield launches


def machine_code(compiled: Any) -> list[Instruction]:
    """The SASS of a compiled kernel."""
    sass = dump(compiled.asm["cubin"], "-sass")
    return [
        Instruction(int(address, 16), guard, opcode, tuple(re.split(r", *", operands)))
        for address, guard, opcode, operands in _INSTRUCTION.findall(sass)
    ]


def resources(compiled: Any) -> Resources:
    """What a compiled kernel takes of a multiprocessor."""
    usage = dict(re.findall(r"(\w+):(\d+)", dump(compiled.asm["cubin"], "-res-usage")))
    return Resources(int(usage["REG"]), int(usage["STACK"]), compiled.metadata.shared)


def dump(binary: bytes, what: str) -> str:
    """What cuobjdump prints of a cubin or a library, given the option `what`."""
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(binary)
        command = [triton.knobs.nvidia.cuobjdump.path, what, file.name]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout
