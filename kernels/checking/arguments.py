"""Any operation's arguments: tensors and plain values in tuples, lists, dicts and dataclasses."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # elements, and so at least the 16 bytes that decide a kernel's variant


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with each leaf changed. What appears twice in it is still one object."""
    return _visit(change, {}, tree)  # closures would form a cycle, and hold the tensors


def _visit(change: Callable[[Any], Any], done: dict[int, Any], node: Any) -> Any:
    if id(node) in done:
        return done[id(node)]
    visit = partial(_visit, change, done)
    if isinstance(node, tuple | list):
        new = getattr(node, "_make", type(node))(map(visit, node))
    elif isinstance(node, dict):
        new = {key: visit(item) for key, item in node.items()}
    elif is_dataclass(node) and not isinstance(node, type):
        new = replace(node, **{f.name: visit(getattr(node, f.name)) for f in fields(node)})
    else:
        new = change(node)
    return done.setdefault(id(node), new)


def tensors(tree: Any) -> list[Tensor]:
    """The tensors of `tree` in order, each as often as it appears."""
    if isinstance(tree, Tensor):
        return [tree]
    if is_dataclass(tree):
        tree = [getattr(tree, field.name) for field in fields(tree)]
    elif isinstance(tree, dict):
        tree = list(tree.values())
    return [t for item in tree for t in tensors(item)] if isinstance(tree, tuple | list) else []


def signature(items: Any) -> Hashable:
    """All that a launcher can see of `items` without reading a tensor. Every call pays for this."""
    key: list[Hashable] = []
    for item in items:
        if item is None or type(item) in (int, bool, float):
            key.append(item)
        elif isinstance(item, Tensor):
            key += item.dtype, item.shape, item.stride(), item.data_ptr() % 16
        elif isinstance(item, tuple | list):
            key.append(signature(item))
        elif isinstance(item, dict):
            key.append(signature(item.items()))
        elif names := getattr(item, "__dataclass_fields__", None):
            key.append(signature([getattr(item, name) for name in names]))
        else:
            key.append(item)
    return tuple(key)


def _end(tensor: Tensor) -> int:
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


def _spans(tree: Any) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Each stretch of memory that `tree` covers, as a vector, with the tensors that lie in it."""

    def place(tensor: Tensor) -> tuple[int, str, int]:
        return tensor.untyped_storage().data_ptr(), str(tensor.dtype), int(tensor.storage_offset())

    left = sorted((t for t in tensors(tree) if t.numel()), key=place, reverse=True)
    while left:
        views = [first := left.pop()]
        end = _end(first)
        while left and place(left[-1]) < (*place(first)[:2], end):
            views.append(left.pop())
            end = max(end, _end(views[-1]))
        yield first.detach().as_strided((end - int(first.storage_offset()),), (1,)), views


def size(tree: Any) -> int:
    """The bytes that a copy of `tree` takes."""
    return sum(span.nbytes for span, _ in _spans(tree))


def copied(tree: Any, convert: Callable[[Tensor], Tensor] = lambda span: span) -> Any:
    """A copy with the same strides, alignment and overlaps, its memory passed through `convert`."""
    copies = {}
    for span, views in _spans(tree):
        start, values = int(span.storage_offset()), convert(span)
        lead = start % _ALIGNMENT
        own = values.new_empty(lead + len(span))
        own[lead:] = values
        for view in views:
            offset = view.storage_offset() - start + lead
            copies[id(view)] = own.as_strided(view.shape, view.stride(), offset)

    def copy(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return copies[id(leaf)] if leaf.numel() else convert(leaf.detach())

    return mapped(copy, tree)


def widened(tree: Any, device: torch.device) -> Any:
    """A copy in float64 on `device`. Scalars such as a learning rate stay as they are."""

    def widen(span: Tensor) -> Tensor:
        return span.to(device, torch.float64 if span.is_floating_point() else span.dtype)

    def settle(leaf: Any) -> Any:
        if isinstance(leaf, torch.dtype) and leaf.is_floating_point:
            return torch.float64
        return leaf.to(scalars[id(leaf)]) if id(leaf) in scalars else leaf

    wide = copied(tree, widen)
    pairs = zip(tensors(wide), tensors(tree), strict=True)
    scalars = {id(copy): source.dtype for copy, source in pairs if source.ndim == 0}
    return mapped(settle, wide)


def stirred(tree: Any, seed: int, keep_nan: bool) -> Any:
    """A copy with numbers of like size and sign, but no ties and no operand that is all zeros."""

    def stir(span: Tensor) -> Tensor:
        if not span.is_floating_point():
            return span
        generator = torch.Generator(span.device).manual_seed(seed + span.numel())
        noise = torch.empty_like(span).uniform_(generator=generator)
        if not span.any():
            return noise
        values = span.nan_to_num(torch.nan if keep_nan else 1.0, 1.0, -1.0)
        return values.mul_(noise.div_(-8).add_(1))

    return copied(tree, stir)


def slices(tree: Any, result: Any, share: float) -> Iterator[Any]:
    """Guesses at the first `share` of the samples of `tree`, which the caller must verify.

    No axis is marked as the batch's. A leading length may count samples or their rows, unless it
    is also an inner one in `tree` or `result`, as a weight's is. Each is tried as the batch size,
    and so is its quotient by each integer at hand, which may count channels.
    """
    shapes = [t.shape for t in tensors([tree, result]) if t.ndim and t.numel()]
    counts = {shape[0] for shape in shapes} - {n for shape in shapes for n in shape[1:]}
    numbers = {1}
    mapped(lambda leaf: numbers.add(leaf) if type(leaf) is int and leaf > 0 else None, tree)
    for batch in sorted({count // n for count in counts for n in numbers if count % n == 0}):
        kept = max(2, int(batch * share))  # a twin would broadcast one, and hide a wrong guess
        if kept < batch:
            yield _cut(tree, {n: n // batch * kept for n in counts if n % batch == 0})


def _cut(tree: Any, lengths: dict[int, int]) -> Any:
    def cut(leaf: Any) -> Any:
        return leaf[: lengths.get(len(leaf))] if isinstance(leaf, Tensor) and leaf.ndim else leaf

    return mapped(cut, tree)
