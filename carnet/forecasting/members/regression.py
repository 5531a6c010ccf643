"""What the known inputs say about each window: a ridge regression within it, and their changes."""

import torch
from torch import Tensor, nn

from carnet.forecasting.inputs.batch import Batch, Seen, known_rows
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.members.evidence import Findings, Term
from carnet.forecasting.members.smoothing import constant, fading

_RIDGE = 4.0  # in rows of evidence against any effect
_ITERATIONS = 6


class Regression(nn.Module):
    """Regresses each window's changes over a season on those of its `width` known inputs."""

    def __init__(self, layout: Layout, width: int) -> None:
        super().__init__()
        self.window, self.rows, self.horizon = (
            layout.window,
            known_rows(layout, width),
            layout.horizon,
        )
        self.season = layout.near[0].steps if layout.near else 1
        self.lag = self.season if 3 * self.season <= self.rows else 1
        weights = fading(self.rows - self.lag, [self.rows])[0]
        self.root = constant((weights / weights.max())[:, None] ** 0.5)
        self.recent = constant(fading(self.window, [(self.window / 3) ** (1 / 3)])[0])

    def forward(self, found: Findings, batch: Batch, window: Seen) -> tuple[Tensor, Tensor]:
        """`window` [T, N] without the inputs' effect, and their effect [S, N] to come."""
        rows, lag, known = self.rows, self.lag, batch.known
        assert known is not None
        values, seen = (each[-rows:] for each in window)
        weight = seen[lag:] * seen[:-lag] * self.root
        change = ((values[lag:] - values[:-lag]) * weight).T.contiguous()[:, None]
        inputs = (known[:, lag:rows] - known[:, : rows - lag]).mul_(
            weight.T.contiguous()[..., None]
        )
        gram, moment = inputs.mT @ inputs, (change @ inputs)[:, 0]
        count = weight.square().sum(0)[:, None]
        identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
        power = (gram * identity).sum(1)
        # An input that hardly moved in the window says nothing about a large move to come.
        reach = (known[:, rows:] - known[:, rows - 1 : rows]).square().mean(1)
        penalty = _RIDGE * (power / (count + 1) + 0.05 * reach) + 0.01 * power + 1e-6
        slopes = _solve(gram + identity * penalty[:, None], moment, power + penalty)
        effect = (slopes[:, None] @ known.mT)[:, 0].T
        effect = effect - effect[:rows].mean(0)
        explained = (slopes * moment).sum(1) / (change.square().sum((1, 2)) + 1e-6)
        past = nn.functional.pad(effect[:rows], (0, 0, self.window - rows, 0)).contiguous()
        future = effect[rows:].contiguous()[batch.steps]
        found.by_window.append(explained[None])
        found.by_step.append(self._changes(known, batch.steps))
        found.terms.append(Term(future - self.recent @ past))
        if self.season > 1:
            usual = past.unflatten(0, (-1, self.season))[-4:].mean(0)
            found.terms.append(Term(future - usual[batch.steps % self.season]))
        return (window.values - past) * window.seen, future

    def _changes(self, known: Tensor, steps: Tensor) -> Tensor:
        """[4 K, S, N]: each step's inputs, and how they differ from earlier and nearby rows."""
        rows, season = self.rows, self.season
        row = torch.arange(rows + self.horizon, device=steps.device)
        at = rows + steps[:, None]
        latest = rows - season + steps[:, None] % season
        usual = (row <= latest) & (row > latest - 4 * season) & ((latest - row) % season == 0)
        nearby = (row >= at - 3) & (row <= at + 2)
        recent = ((row < rows) & (row >= rows - 3)).expand_as(usual)
        picks = torch.stack([row == at, usual, nearby, recent]).float()
        picks = picks / picks.sum(2, keepdim=True)
        picks = torch.cat([picks[:1], picks[:1] - picks[1:]])
        found = (known.mT @ picks.flatten(0, 1).T).unflatten(2, (4, -1))
        return found.permute(2, 1, 3, 0).flatten(0, 1)


def _solve(matrix: Tensor, target: Tensor, diagonal: Tensor) -> Tensor:
    """A few steps of conjugate gradients for each of N systems, which ONNX can hold."""
    solution, residual = torch.zeros_like(target), target
    direction = residual / diagonal
    size = (residual * direction).sum(1, keepdim=True)
    for _ in range(min(_ITERATIONS, target.shape[1])):
        image = (matrix * direction[:, None]).sum(2)
        stride = size / ((direction * image).sum(1, keepdim=True) + 1e-12)
        solution, residual = solution + stride * direction, residual - stride * image
        scaled = residual / diagonal
        size, before = (residual * scaled).sum(1, keepdim=True), size
        direction = scaled + size / (before + 1e-12) * direction
    return solution
