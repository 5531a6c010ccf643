"""From a batch to its evidence."""

import math

import torch
from torch import Tensor, nn

from carnet.forecasting.inputs.batch import Batch, Seen
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.members.evidence import Evidence, Findings, Term, squash
from carnet.forecasting.members.regression import Regression
from carnet.forecasting.members.seasons import Decomposition, Rows
from carnet.forecasting.members.smoothing import TINY, constant, fading, soft_median

_LEAST_SCALE = 0.03  # of a window, in units of its series' usual change
_SPIKE = 8.0  # mean absolute deviations, beyond which a lone value is cut
_FAULT = 4.0  # times the size that it is cut to, beyond which it is left out
_LATEST = 32  # rows whose median is a forecast


class Examiner(nn.Module):
    """`examiner(batch)` is its `Evidence`, for batches with `known` inputs."""

    def __init__(self, layout: Layout, known: int) -> None:
        super().__init__()
        self.layout, rows = layout, layout.window
        self.decomposition = Decomposition(layout)
        self.regression = Regression(layout, known) if known else None
        self.overall = constant(fading(rows, [rows / 2])[0])
        self.blocks = layout.near[-1].repeats if layout.near else rows
        self.latest = constant(fading(min(rows, _LATEST), [3, 16]).T[..., None])
        self.lag = lag = min(layout.near[0].steps if layout.near else 3, rows // 2)
        self.growing = constant(fading(rows - lag, [lag / 4, lag, 4 * lag]))
        self.waves = nn.Buffer(torch.tensor(layout.waves).long().view(-1, 2, 1), persistent=False)

    def forward(self, batch: Batch) -> Evidence:
        found, steps = Findings(), batch.steps
        (shape, seen), centre, scale = self._normalise(batch.window)
        lowest, highest = shape.amin(0), shape.amax(0)
        bottom = torch.minimum(((batch.zero - centre) / scale).clamp(min=-30), lowest)
        floored = (batch.floor == batch.zero).float()
        found.by_window += [floored[None], squash(torch.stack([bottom, lowest, highest]))]
        ahead = steps[:, None].float() + 1
        damped = ahead / (1 + ahead / (4 * self.layout.horizon))
        timing = torch.stack([2 * ahead / self.layout.horizon - 1, 2 * ahead.rsqrt() - 1])
        found.by_step += [timing.expand(-1, -1, seen.shape[1]), *self._calendar(batch)]
        if batch.past is not None:
            latest = (past := normalised_past(batch.past))[:, -4:].mean(1)
            found.by_window.append(0.5 * squash(torch.cat([past[:, -1] - latest, latest], 1)).T)

        values, effect = shape, torch.zeros_like(ahead * bottom)
        if self.regression is not None:
            values, effect = self.regression(found, batch, Seen(shape, seen))
        rows = Rows(values, seen, bottom, effect, _LEAST_SCALE / scale)
        sigma, extremes = self.decomposition(found, rows, steps, damped)
        count = self.latest.shape[0]
        medians = soft_median(
            shape[-count:, None], seen[-count:, None] * self.latest, 0.3 * sigma[0]
        )
        found.offer(medians[:, None].expand(-1, *effect.shape), -5.0)
        found.offer(bottom.expand(1, *effect.shape), 0.5 * bottom - 5)

        anchors, prior = torch.cat(found.anchors), torch.cat(found.priors)[:, None]
        mixed = (prior.softmax(0) * anchors).sum(0)
        for rate in self._growth(found, (shape - bottom) * seen, seen):
            growth = (rate * damped).clamp(-1.5, 1.2).exp() - 1
            found.terms.append(Term((mixed - bottom).clamp(min=0) * growth))
        shown = len(found.terms)  # the rest would tell a network which day it is looking at
        for distant in batch.distant:
            found.terms += _earlier_years(distant, scale, sigma)
        reference = mixed + sum(share * change for change, share in found.terms if share)

        anchors = (anchors - mixed) / sigma
        terms = torch.stack([change for change, _ in found.terms]) / sigma
        reach = (extremes - reference) / sigma
        places = torch.stack([reference, reference - bottom, highest - reference])
        spreads = torch.stack([*found.spreads, torch.ones_like(sigma)]) / sigma
        by_step = squash(torch.cat([anchors, terms[:shown], reach, places]).clamp(-30, 30))
        return Evidence(
            reference=reference * scale + centre,
            sigma=sigma * scale,
            anchors=anchors,
            prior=prior,
            terms=terms,
            reach=reach,
            by_step=torch.cat([by_step, 0.7 * (spreads + 0.02).log(), *found.by_step]),
            by_window=torch.cat(found.by_window),
            shape=shape,
        )

    def _normalise(self, window: Seen) -> tuple[Seen, Tensor, Tensor]:
        """The window in its own units, with its centre and scale.

        Spikes are cut, twice over since they swell the scale, unless they recur or have lasted.
        """
        values, seen = window
        total = self.overall @ seen + TINY
        a, b, c = values[-3:]
        lasting = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
        for cut in (True, True, False):
            centre = self.overall @ values / total
            swing = (values - centre) * seen
            scale = self.overall @ (sizes := swing.abs()) / total + _LEAST_SCALE
            if cut:
                peaks = sizes.unflatten(0, (self.blocks, -1)).amax(1)
                recurring = peaks.topk(min(self.blocks // 2, 2) + 1, 0).values[-1]
                real = torch.maximum(recurring, (lasting - centre).abs() * seen[-2])
                limit = torch.maximum(_SPIKE * scale, 1.5 * real)
                values = torch.maximum(torch.minimum(swing, limit), -limit) + centre * seen
        seen = seen * (_FAULT * limit - (window.values - centre).abs()).sign().clamp(min=0)
        return Seen(swing * seen / scale, seen), centre, scale

    def _growth(self, found: Findings, positive: Tensor, seen: Tensor) -> Tensor:
        """Growth per step [2, N]: of the last few rows, and of a season, on the one before."""
        lag = self.lag
        both = seen[lag:] * seen[:-lag]
        now, then = (self.growing @ (each * both) for each in (positive[lag:], positive[:-lag]))
        slack = 0.05 * (now[-1] + then[-1]) + 1e-6
        rates = ((now + slack) / (then + slack)).log()
        found.by_window.append(squash(3 * rates))
        return rates[:2] / lag

    def _calendar(self, batch: Batch) -> list[Tensor]:
        layout, inputs, position = self.layout, [], batch.position.flatten()
        if layout.waves:
            turns, length = self.waves.unbind(1)
            start, ahead = (
                (each % length * turns % length).float() / length
                for each in (position, batch.steps)
            )
            angle = (start[:, None] + ahead[..., None]) * math.tau
            inputs += [angle.sin(), angle.cos()]
        if layout.week:
            days = torch.arange(-(-layout.week // layout.day), device=position.device)
            weekday = (position + batch.steps[:, None]) % layout.week // layout.day
            inputs.append((weekday == days[:, None, None]).float())
        return inputs


def normalised_past(past: Tensor) -> Tensor:
    """Past inputs [N, rows, P] in the units of their own window."""
    past = past - past.mean(1, keepdim=True)
    return past / (past.abs().mean(1, keepdim=True) + 0.02)


def _earlier_years(distant: Seen, scale: Tensor, sigma: Tensor) -> list[Term]:
    """How a step's row in earlier repeats of a long season stood out from the rows about it."""
    values, seen = distant
    around, before = (
        values[:, part].sum(1) / (seen[:, part].sum(1) + TINY)
        for part in (slice(1, 3), slice(4, None))
    )
    own, dated = values[:, 0], values[:, 3]
    beside = seen[:, 0] * torch.maximum(seen[:, 1], seen[:, 2])
    changes = torch.stack(
        [(2 * around + own) / 3 - before, own - before, own - around, dated - around]
    )
    there = torch.stack([beside * seen[:, 4]] * 2 + [beside, beside * seen[:, 3]])
    changes = (changes / scale).clamp(-4 * _SPIKE, 4 * _SPIKE) * there
    count = there.sum(1)
    means = changes.sum(1) / count.clamp(min=1)
    changes = changes + (1 - there) * means[:, None]
    # What every year showed, well above the noise, will probably come again.
    agreed = changes.amin(1).clamp(min=0) + changes.amax(1).clamp(max=0)
    agreed = agreed**3 / (agreed**2 + 9 * sigma**2) * (count - 1).clamp(0, 1)
    means = squash(means / sigma) * sigma
    return [Term(means[0], 0.1), Term(agreed[1], 0.7), *map(Term, (*means[2:], *agreed[2:]))]
