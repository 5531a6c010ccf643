"""From a batch to the simple forecasts that members weigh, and the facts that they weigh them by.

Nothing here is learned, and nothing depends on which series a window is from. So a member with
no training at all is already a fair seasonal smoother, and a new series is as good as a fitted one.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from carnet.forecasting.batch import Batch, Seen, silent_rows
from carnet.forecasting.layout import Layout
from carnet.forecasting.regression import Regression
from carnet.forecasting.smoothing import (
    TINY,
    Profiler,
    Slopes,
    constant,
    fading,
    soft_median,
)

LEAST_SCALE = 0.03  # of a window, in units of its series' usual change
_CLIP = 8.0  # mean absolute deviations, beyond which a lone spike is cut
_LEVELS = 5
_SAME_PHASE = 10  # the most repeats whose values are compared one by one


class Evidence(NamedTuple):
    """For S steps of N windows. Anchors, terms and reaches are in `sigma`s from `reference`."""

    reference: Tensor  # [S, N], the untrained forecast, in the batch's units
    sigma: Tensor  # [S, N], about its error
    anchors: Tensor  # [A, S, N], forecasts to choose among
    prior: Tensor  # [A, 1, N], their logits before training
    terms: Tensor  # [G, S, N], corrections to add some share of
    reach: Tensor  # [2, S, N], the least and greatest recent values at the same phase
    by_step: Tensor  # [F, S, N]
    by_window: Tensor  # [W, N]
    shape: Tensor  # [T, N], the window less its mean, over its scale
    scale: Tensor  # [N]


class _Findings:
    """The parts of an `Evidence` while they are collected, in units of the window's scale."""

    def __init__(self) -> None:
        self.anchors: list[Tensor] = []  # each [a, S, N]
        self.priors: list[Tensor] = []  # each [a, N]
        self.terms: list[tuple[Tensor, float]] = []  # [S, N], and its share before training
        self.step_sizes: list[Tensor] = []  # [S, N] sizes of errors
        self.sizes: list[Tensor] = []  # [n, N] sizes of errors
        self.by_step: list[Tensor] = []  # [f, S, N]
        self.by_window: list[Tensor] = []  # [w, N]

    def offer(self, anchors: Tensor, prior: Tensor | float) -> None:
        self.anchors.append(anchors)
        self.priors.append(torch.zeros_like(anchors[:, 0]) + prior)


def squash(x: Tensor) -> Tensor:
    return x * (1 + x.abs()).rsqrt()


class Examiner(nn.Module):
    """`examiner(batch)` is its `Evidence`."""

    def __init__(self, layout: Layout, known: int) -> None:
        super().__init__()
        self.layout = layout
        rows, horizon = layout.window, layout.horizon
        ages = np.r_[0, np.geomspace(1, max(rows / 3, 2), _LEVELS - 1)]
        levels = fading(rows, ages)
        levels[0] = (1.0 + np.arange(rows)[::-1]) ** -8
        self.levels, self.log_ages = constant(levels), constant(np.log1p(2 * ages)[:, None])
        self.overall = constant(fading(rows, [rows / 2]))
        self.profilers = nn.ModuleList(Profiler(each.steps, each.repeats) for each in layout.near)
        self.slopes = Slopes(rows, [max(min(horizon, rows / 4) / 2, 1.5), rows])
        self.far = max(min(max(horizon, 4), rows // 3), 2)
        self.near_weights = constant(fading(rows - 1, [max(self.far / 2, 3), rows / 2]))
        self.far_weights = constant(fading(rows - self.far, [max(self.far, 6), rows / 2]))
        self.blocks = layout.near[-1].repeats if layout.near else rows
        self.latest = min(rows, 32)
        self.latest_weights = constant(fading(self.latest, [3, 16]).T[..., None])
        self.phase_weights = constant(fading(_SAME_PHASE, [5]).T[..., None])
        self.growth_lag = lag = min(layout.near[0].steps if layout.near else 3, rows // 2)
        self.growth_weights = constant(fading(rows - lag, [lag / 4, lag, 4 * lag]))
        self.regression = Regression(layout, known) if known else None
        turns = torch.tensor([1 / period for period in layout.waves], dtype=torch.float64)
        self.turns = nn.Buffer(turns[:, None, None], persistent=False)

    def forward(self, batch: Batch) -> Evidence:
        found, steps, seen = _Findings(), batch.steps, batch.window.seen
        shape, centre, scale = self._normalise(batch.window)
        zero = (batch.zero - centre) / scale
        lowest, highest = shape.amin(0), shape.amax(0)
        floored = (batch.floor == batch.zero).float()
        bottom = torch.minimum(zero.clamp(min=-30), lowest)

        x, effect = shape, torch.zeros_like(steps[:, None] * zero)
        if self.regression is not None and batch.known is not None:
            past, future, explained = self.regression(batch.known, shape, seen)
            x, effect = (shape - past) * seen, future[steps]
            found.by_window.append(explained[None])
            found.by_step.append(self.regression.features(batch.known, steps))
            found.terms.append((effect - (self.levels[2] @ past), 0.0))
            if self.layout.near:
                usual = past.view(-1, self.layout.near[0].steps, past.shape[1])[-4:].mean(0)
                found.terms.append((effect - usual[steps % usual.shape[0]], 0.0))

        rest, extremes = self._seasons(found, x, seen, bottom, effect, steps)
        sigma, liking = self._errors(found, rest, seen, steps, LEAST_SCALE / scale)
        for index, prior in enumerate(found.priors):
            if prior.shape[0] == _LEVELS:
                found.priors[index] = prior + liking
        latest = seen[-self.latest :, None] * self.latest_weights
        medians = soft_median(shape[-self.latest :, None], latest, 0.3 * sigma[0])
        found.offer(torch.cat([medians, bottom[None]])[:, None].expand(-1, *effect.shape), -5.0)
        found.priors[-1][2] -= 0.5 * -bottom
        ahead = steps[:, None] + 1.0
        damped = ahead / (1 + ahead / (4 * self.layout.horizon))
        quick, slow = self.slopes(rest, seen)
        found.terms += [(quick * damped, 0.1), (slow * damped, 0.4)]
        growth = self._growth(found, (shape - bottom) * seen, seen)
        self._calendar(found, batch)
        if batch.past is not None:
            found.by_window.append(_past_changes(batch.past))

        anchors, prior = torch.cat(found.anchors), torch.cat(found.priors)[:, None]
        reference = (prior.softmax(0) * anchors).sum(0)
        size = (reference - bottom).clamp(min=0)
        found.terms += [(size * (rate * damped).clamp(-1.5, 1.2).expm1(), 0.0) for rate in growth]
        shown = len(found.terms)  # the rest would tell a network which day it is looking at
        for distant in batch.distant:
            found.terms += self._distant(distant, scale, sigma)
        drift = sum(share * term for term, share in found.terms if share)
        per_sigma = 1 / sigma
        anchors = (anchors - reference) * per_sigma
        reference = reference + drift
        terms = torch.stack([term for term, _ in found.terms]) * per_sigma
        reach = (extremes - reference) * per_sigma
        log_sigma, typical = sigma.log(), found.sizes[0][-1]
        places = torch.stack([reference, reference - bottom, highest - reference])
        sizes = torch.stack([*found.step_sizes, sigma.new_ones(()).expand_as(sigma)])
        by_step = [squash(torch.cat([anchors, terms[:shown], reach, places]).clamp(-30, 30))]
        by_step += [0.7 * ((sizes + 0.02 * sigma).log() - log_sigma), *found.by_step]
        by_window = [0.7 * (torch.cat(found.sizes) / (typical + 1e-4) + 0.02).log()]
        by_window += [torch.stack([floored, squash(bottom), squash(lowest), squash(highest)])]
        return Evidence(
            reference=reference * scale + centre,
            sigma=sigma * scale,
            anchors=anchors,
            prior=prior,
            terms=terms,
            reach=reach,
            by_step=torch.cat(by_step),
            by_window=torch.cat([*by_window, *found.by_window]),
            shape=shape,
            scale=scale,
        )

    def _normalise(self, window: Seen) -> tuple[Tensor, Tensor, Tensor]:
        """The window with lone spikes cut, in its own units, and its centre and scale."""
        values, seen = window
        weights = self.overall[0]
        total = weights @ seen + TINY
        a, b, c = values[-3:]
        lasting = torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))
        for last in (False, False, True):
            centre = weights @ values / total
            swing = (values - centre) * seen
            scale = weights @ swing.abs() / total + LEAST_SCALE
            if not last:
                limit = torch.maximum(_CLIP * scale, 1.5 * (lasting - centre).abs() * seen[-2])
                peaks = swing.abs().unflatten(0, (self.blocks, -1)).amax(1)
                recurring = peaks.topk(min(self.blocks // 2, 2) + 1, 0).values[-1]
                limit = torch.maximum(limit, 1.5 * recurring)
                values = torch.maximum(torch.minimum(swing, limit), -limit) + centre * seen
        return swing / scale, centre, scale

    def _seasons(
        self,
        found: _Findings,
        x: Tensor,
        seen: Tensor,
        bottom: Tensor,
        effect: Tensor,
        steps: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Offer levels under each season in turn. Gives `x` without them, and its extremes."""
        weight = self.levels @ seen + TINY
        levels = self.levels @ x / weight
        found.offer(levels[:, None] + effect, -2.0 * len(self.profilers))
        latest = x[-self.latest :]
        extremes = torch.stack([latest.amin(0), latest.amax(0)])[:, None] + effect
        positive = (x - bottom).clamp(min=0) * seen
        recent_positive = self.levels @ positive / weight
        rest, factor, added, ratio = x, torch.ones_like(x), effect, 1.0
        for index, profiler in enumerate(self.profilers):
            profile = profiler(rest, positive, factor, seen)
            shape, phase = (profiler.repeats, profiler.steps, -1), steps % profiler.steps
            rest = (rest.view(shape) - profile.added).flatten(0, 1) * seen
            factor = (factor.view(shape) * profile.factor).flatten(0, 1)
            added, ratio = added + profile.added[phase], ratio * profile.factor[phase]
            prior = -1.0 * (len(self.profilers) - 1 - index)
            levels = self.levels @ rest / weight
            found.offer(levels[:, None] + added, prior)
            exposure = self.levels @ (factor * seen) / weight
            overall = recent_positive[-2] / (exposure[-2] + 1e-3)
            scaled = (recent_positive + 0.1 * overall) / (exposure + 0.1)
            found.offer(scaled[:, None] * ratio + (bottom + effect), prior)

            count = min(profiler.repeats, _SAME_PHASE)
            same, there = (each.view(shape)[-count:, phase] for each in (x, seen))
            weights = there * self.phase_weights[-count:] + 1e-9
            same = same + (1 - there) * (levels[-2] + added - effect)
            spread = profile.spread[phase]
            median = soft_median(same, weights, spread + 1e-3)
            mean = (same * weights).sum(0) / weights.sum(0)
            found.offer(torch.stack([same[-1], median, mean]) + effect, prior - 3)
            own = torch.stack([same.amin(0), same.amax(0)]) + effect
            if index == 0:
                extremes = own
            else:
                found.terms += [(each - mean - effect, 0.0) for each in own]
            blurred = profiler.blur[phase]
            found.terms += [
                (profile.recent[phase], 0.1),
                (profile.added[phase], 0.0),
                (blurred @ profile.added - profile.added[phase], 0.0),
            ]
            found.step_sizes += [spread, blurred @ profile.spread]
            found.by_step.append(there[-1:])
            found.by_window.append(torch.stack([2 * profile.trust - 1, 2 / (1 + profile.repeats)]))
        return rest, extremes

    def _errors(
        self, found: _Findings, rest: Tensor, seen: Tensor, steps: Tensor, least: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each step's likely error, and logits for the levels, if noise lies on a random walk."""
        sizes = []
        for lag, weights in ((1, self.near_weights), (self.far, self.far_weights)):
            both = seen[lag:] * seen[:-lag]
            change = (rest[lag:] - rest[:-lag]).abs() * both
            hint = 0.3 * weights[:, -1:]  # a window with few pairs leans on its own scale
            sizes.append((weights @ change + hint * 0.3) / (weights @ both + hint) + least)
        near, far = (each.mean(0).square() for each in sizes)
        walk = (far - near).clamp(min=0) / (self.far - 1) + 0.002 * near
        noise = ((near - walk) / 2).clamp(min=0) + 0.02 * near
        silent = silent_rows(seen)
        ahead = steps[:, None] + 1.0
        sigma = (noise + walk * (ahead + silent.clamp(max=4 * self.far))).sqrt()
        best = (1 + 3 * noise / walk).log() / 2
        found.sizes += [torch.cat(sizes), (self.levels[1:3] @ (rest - self.levels[3] @ rest).abs())]
        count = seen.sum(0)
        found.by_window.append(
            torch.stack(
                [best - 1.5, silent.log1p() / 2, count / len(seen), 2 * (1 + count).rsqrt()]
            )
        )
        timing = torch.stack([ahead / self.layout.horizon * 2 - 1, 2 * ahead.rsqrt() - 1])
        found.by_step.append(timing.expand(-1, -1, seen.shape[1]))
        return sigma, -torch.square(self.log_ages - best)

    def _growth(self, found: _Findings, positive: Tensor, seen: Tensor) -> Tensor:
        """Growth per step [2, N]: of the last few rows, and of a season, on the one before."""
        lag = self.growth_lag
        both = seen[lag:] * seen[:-lag]
        now, then = (
            self.growth_weights @ (each * both) for each in (positive[lag:], positive[:-lag])
        )
        slack = 0.05 * (now[-1] + then[-1]) + 1e-6
        rates = ((now + slack) / (then + slack)).log()
        found.by_window.append(squash(3 * rates))
        return rates[:2] / lag

    def _distant(self, distant: Seen, scale: Tensor, sigma: Tensor) -> list[tuple[Tensor, float]]:
        """How the same rows of earlier years stood out from their neighbours and their past."""
        values, seen = distant
        around, before = (
            values[:, part].sum(1) / (seen[:, part].sum(1) + TINY)
            for part in (slice(1, 3), slice(4, None))
        )
        beside = seen[:, 0] * torch.maximum(seen[:, 1], seen[:, 2])
        broad = (2 * around + values[:, 0]) / 3 - before
        own = values[:, 0]
        changes = torch.stack([broad, own - before, own - around, values[:, 3] - around])
        there = torch.stack([beside * seen[:, 4]] * 2 + [beside, beside * seen[:, 3]])
        changes = (changes / scale).clamp(-4 * _CLIP, 4 * _CLIP) * there
        count = there.sum(1)
        means = changes.sum(1) / count.clamp(min=1)
        changes = changes + (1 - there) * means[:, None]
        # What every year showed, well above the noise, will probably come again.
        agreed = (changes.amin(1).clamp(min=0) + changes.amax(1).clamp(max=0)) * (count - 1).clamp(
            0, 1
        )
        agreed = agreed**3 / (agreed**2 + 9 * sigma**2)
        means = squash(means / sigma) * sigma
        return [
            (means[0], 0.1),
            (means[2], 0.0),
            (means[3], 0.0),
            (agreed[1], 0.7),
            (agreed[2], 0.0),
            (agreed[3], 0.0),
        ]

    def _calendar(self, found: _Findings, batch: Batch) -> None:
        layout = self.layout
        position = (batch.position.flatten() + batch.steps[:, None]) % layout.period
        if layout.waves:
            turns = position * self.turns
            angle = (turns - turns.floor()).float() * math.tau
            found.by_step += [angle.sin(), angle.cos()]
        if layout.week:
            days = torch.arange(-(-layout.week // layout.day), device=position.device)
            found.by_step.append(
                (position % layout.week // layout.day == days[:, None, None]).float()
            )


def _past_changes(past: Tensor) -> Tensor:
    """[2 P, N]: where the last row and the last few lie among the earlier ones."""
    past = past - past.mean(1, keepdim=True)
    past = past / (past.abs().mean(1, keepdim=True) + 0.02)
    latest = past[:, -4:].mean(1)
    return 0.5 * squash(torch.cat([past[:, -1] - latest, latest], 1)).T
