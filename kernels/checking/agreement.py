"""Whether a kernel agrees with its twin, for the tests, `carnet check` and the self-check alike.

The rule is FlashAttention's. Against float64, a result may have twice the RMS error of stock
PyTorch in the same dtype, plus a few units of rounding at the tensor's own scale.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from carnet.kernels.checking.arguments import copied, size, tensors, widened

if TYPE_CHECKING:
    from carnet.kernels.dispatch import Operation

ROUNDINGS = 4


class Call(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]

    def of(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


class Gap(NamedTuple):
    name: str
    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed  # False for NaN


class Written(NamedTuple):
    """One tensor as the kernel, the twin and the twin in float64 wrote it."""

    name: str
    ours: Tensor
    stock: Tensor
    exact: Tensor
    before: Tensor | None = None  # for an argument, of which only the changed cells are here


def gap(name: str, ours: Tensor, stock: Tensor, exact: Tensor, dtype: torch.dtype) -> Gap:
    """Judge `ours` by the rule, for a computation in `dtype`."""
    if ours.shape != exact.shape:
        return Gap(name, torch.inf, 0.0)

    def rms(x: Tensor) -> float:
        return float(x.square().mean().sqrt())

    ours, stock, exact = (t.detach().cpu().double() for t in (ours, stock, exact))
    floor = ROUNDINGS * torch.finfo(dtype).eps / 2 * rms(exact)
    return Gap(name, rms(ours - exact), 2 * rms(stock - exact) + floor)


def cell_gap(written: Written, dtype: torch.dtype) -> Gap:
    """The rule for data that nobody chose. It looks for wrong cells, and not for lost digits.

    It takes the worst cells, since an average would hide one wrong tile among thousands. A few
    may be far off: a draw or the sign of an error can hang on the last bit.
    """
    name, ours, stock, exact, before = written
    if ours.shape != exact.shape or ours.dtype != stock.dtype:
        return Gap(name, torch.inf, 0.0)
    if not (stock.isfinite().all() and exact.isfinite().all()):
        return Gap(name, 0.0, torch.inf)  # nothing to hold it to
    if not ours.isfinite().all():
        return Gap(name, torch.inf, 0.0)
    exact, cells = exact.to(ours.device, torch.float64), ours.numel()
    error = (exact - ours).abs_().flatten().topk(1 + min(cells // 1024, 8)).values[-1]
    allowed = 4 * (exact - stock).abs_().max()
    if ours.is_floating_point():
        scale = change = exact.abs().max()
        if before is not None:  # an update is judged by its own size, and not by the weight's
            change = scale.fmin((exact - before).abs_().max())
        eps = max(torch.finfo(dtype).eps, torch.finfo(torch.float16).eps)
        rounding = eps * change + torch.finfo(ours.dtype).eps * scale
        luck = max(1, 16 / cells)  # a few cells may all be small by cancellation
        allowed += ROUNDINGS / 2 * luck * rounding + torch.finfo(torch.float32).tiny
    return Gap(name, float(error), float(allowed))


def outcomes(
    operation: "Operation", before: Call, after: Call, result: Any, exact_on: torch.device
) -> Iterator[Written]:
    """All that `operation` returns or changes. Its launcher turned `before` into `after`."""
    sides = [(tensors(operation.finish(result)), tensors(after))]
    for call in (copied(before), widened(before, exact_on)):
        given = tensors(call)
        sides.append((tensors(operation.finish(call.of(operation.twin))), given))
    results, arguments = zip(*sides, strict=True)
    for index, (ours, stock, exact) in enumerate(zip(*results, strict=True)):
        if exact.numel() or ours.numel():
            yield Written(f"result {index}", ours, stock, exact)
    for index, (old, *new) in enumerate(zip(tensors(before), *arguments, strict=False)):
        if old.nbytes > size(old):  # windows overlap, so they are only read, and may be vast
            continue
        if (changed := _differs(new[0], old) | _differs(new[1], old)).any():
            yield Written(f"argument {index}", *(t.to(old.device)[changed] for t in (*new, old)))


def _differs(new: Tensor, old: Tensor) -> Tensor:
    return (new != old) & ~(new.isnan() & old.isnan())
