"""What a launch reads and writes, derived from its own code and never from its name.

A kernel is taken to stay inside the views that it is given, and to touch all of each.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from carnet.kernels.language import triton

CSRC = Path(__file__).resolve().parents[2] / "csrc"


class Accesses(NamedTuple):
    reads: list[Tensor]
    writes: list[Tensor]


def tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def of_triton(compiled: Any, named: dict[str, Any]) -> Accesses:
    """The arguments from which a pointer leads to a load, and those from which to a store."""
    given = tensors([named.get(name) for name in compiled.src.fn.arg_names])
    uses = list(zip(given, pointer_uses(compiled.asm["ttir"]), strict=True))
    return Accesses(*([tensor for tensor, use in uses if kind in use] for kind in "rw"))


def of_operator(operator: Any, args: tuple, kwargs: dict[str, Any], out: Any) -> Accesses:
    """PyTorch's operators write their results, and the arguments that their schema marks."""
    found = Accesses([], tensors(out))
    for place, argument in enumerate(operator._schema.arguments):
        value = args[place] if place < len(args) else kwargs.get(argument.name)
        written = argument.alias_info and argument.alias_info.is_write
        (found.writes if written else found.reads).extend(tensors(value))
    return found


def of_extension(name: str, arguments: tuple) -> Accesses:
    """An entry point of csrc/ may write through each pointer that is not const."""
    found = Accesses([], [])
    for parameter, value in zip(_c_parameters(name), arguments, strict=True):
        (found.reads if parameter.startswith("const ") else found.writes).extend(tensors(value))
    return found


def extension_kernels(name: str, arguments: tuple) -> list[str]:
    """What an entry point launches. A reduction in several splits takes a second kernel."""
    splits = dict(zip(_c_parameters(name), arguments, strict=True)).get("int64_t splits", 1)
    return [f"pool_{name}", *["pool_merge"] * (splits > 1)]


@cache
def _c_parameters(name: str) -> list[str]:
    """The declarations of the parameters of `carnet_<name>`, after the `Call` that all take."""
    source = "".join(path.read_text() for path in CSRC.glob("*.cu"))
    (declared,) = re.findall(rf"EXPORT int carnet_{name}\((.*?)\)", source, re.DOTALL)
    return [parameter.strip() for parameter in declared.split(",")[1:]]


class _Op(NamedTuple):
    """An operation of Triton's IR. A value is its id if it holds pointers, and otherwise None."""

    name: str
    operands: list[int | None]
    results: list[int | None]
    regions: list[int]
    region: int | None  # that it stands in
    block_arguments: list[int | None]  # of the block that it stands in


def _parse(ttir: str) -> list[_Op]:
    ops: list[_Op] = []

    def values(get: Any, count: int) -> list[int | None]:
        return [v.id() if "!tt.ptr" in str(v.get_type()) else None for v in map(get, range(count))]

    def visit(op: Any) -> None:
        if block := op.get_block():
            operands = values(op.get_operand, op.get_num_operands())
            results = values(op.get_result, op.get_num_results())
            regions = [op.get_region(i).id() for i in range(op.get_num_regions())]
            arguments = values(block.get_argument, block.get_num_arguments())
            region = block.get_parent().id()
            ops.append(_Op(op.get_name(), operands, results, regions, region, arguments))

    ir = triton._C.libtriton.ir
    ir.load_dialects(context := ir.context())
    with TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ttir")).write_text(ttir)
        ir.parse_mlir_module(str(path), context).walk(visit)
    return ops


def _flows(op: _Op, inner: list[_Op]) -> Iterator[tuple[int | None, int | None]]:
    """Pairs of a value and one that it can become in `op`, whose regions hold `inner`."""
    ends = [each for each in inner if each.name in ("scf.yield", "scf.condition")]
    if not ends:
        yield from ((operand, result) for operand in op.operands for result in op.results)
    carried = [op.results, *(end.block_arguments for end in ends)]
    # Bounds, conditions and counters come first, so the carried values line up from the right.
    for sources in [op.operands, *(end.operands for end in ends)] if ends else []:
        for targets in carried:
            yield from zip(reversed(sources), reversed(targets), strict=False)


@cache
def pointer_uses(ttir: str) -> list[str]:
    """For each pointer that a kernel takes, in order: "r", "w", "rw", or "" if it is unused."""
    ops = _parse(ttir)
    inside, sources = defaultdict(list), defaultdict(set)
    for op in ops:
        inside[op.region].append(op)
    for op in ops:
        for source, target in _flows(op, [each for r in op.regions for each in inside[r]]):
            if source and target:
                sources[target].add(source)

    (function,) = (op for op in ops if op.name == "tt.func")
    parameters = [value for value in inside[function.regions[0]][0].block_arguments if value]
    uses: dict[int, set[str]] = {value: set() for value in parameters}
    for op in ops:
        if any(op.results) or op.name.startswith("scf."):
            continue
        # Whatever else takes a pointer, such as an atomic or inline assembly, may do both.
        kinds = {"tt.load": "r", "tt.store": "w"}.get(op.name, "rw")
        pending, seen = [value for value in op.operands if value], set()
        while pending:
            seen.add(value := pending.pop())
            if value in uses:
                uses[value].update(kinds)
            elif not sources[value]:
                raise ValueError(f"A pointer of {op.name} comes from no argument of its kernel.")
            pending += sources[value] - seen
    return ["".join(sorted(uses[value])) for value in parameters]
