"""Take windows apart into a level, a trend and each season, and offer the forecasts they give."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from carnet.forecasting.inputs.batch import silent_rows
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.members.evidence import Findings, Term
from carnet.forecasting.members.smoothing import (
    TINY,
    Profile,
    Profiler,
    Slopes,
    constant,
    fading,
    soft_median,
)

_SAME_PHASE = 10  # the most repeats whose values are compared one by one
_LATEST = 32  # rows, whose extremes stand in for those at the same phase where there is no season


class Rows(NamedTuple):
    """N windows in their own scale, less the effect of their known inputs."""

    values: Tensor  # [T, N]
    seen: Tensor  # [T, N]
    bottom: Tensor  # [N], the zero that ratios are taken from
    effect: Tensor  # [S, N], of the known inputs on the steps to forecast
    least: Tensor  # [N], the smallest error that is believed


class Decomposition(nn.Module):
    """Offers five levels, from the last value to a long mean, under each season in turn."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        rows, self.horizon = layout.window, layout.horizon
        ages = np.r_[0, np.geomspace(1, max(rows / 3, 2), 4)]
        levels = fading(rows, ages)
        levels[0] = (1.0 + np.arange(rows)[::-1]) ** -8
        self.levels, self.log_sizes = constant(levels), constant(np.log1p(2 * ages)[:, None])
        self.profilers: Any = nn.ModuleList(
            Profiler(each.steps, each.repeats) for each in layout.near
        )
        self.unproven = layout.unproven
        self.slopes = Slopes(rows, [max(min(self.horizon, rows / 4) / 2, 1.5), rows])
        self.far = max(min(max(self.horizon, 4), rows // 3), 2)
        self.near_weights = constant(fading(rows - 1, [max(self.far / 2, 3), rows / 2]))
        self.far_weights = constant(fading(rows - self.far, [max(self.far, 6), rows / 2]))
        self.phase_weights = constant(fading(_SAME_PHASE, [5]).T[..., None])

    def forward(
        self, found: Findings, rows: Rows, steps: Tensor, damped: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gives each step's likely error [S, N], and the extremes [2, S, N] at its phase."""
        values, seen, bottom, effect, _ = rows
        weight = self.levels @ seen + TINY
        families = [((self.levels @ values / weight)[:, None] + effect, -2.0 * len(self.profilers))]
        latest = values[-_LATEST:]
        extremes = torch.stack([latest.amin(0), latest.amax(0)])[:, None] + effect
        positive = (values - bottom).clamp(min=0) * seen
        recent = self.levels @ positive / weight
        rest, before, factor = values, values, torch.ones_like(values)
        added, ratio = torch.zeros_like(effect), torch.ones_like(effect)
        for index, profiler in enumerate(self.profilers):
            profile: Profile = profiler(rest, positive, factor, seen)
            shape, phase = (profiler.repeats, profiler.steps, -1), steps % profiler.steps
            before, rest = rest, (rest.view(shape) - profile.added).flatten(0, 1) * seen
            factor = (factor.view(shape) * profile.factor).flatten(0, 1)
            own, spread = profile.added[phase], profile.spread[phase]
            added, ratio = added + own, ratio * profile.factor[phase]
            prior = index + 1.0 - len(self.profilers)
            additive = (self.levels @ rest / weight)[:, None] + added
            # A ratio of sums gives no say to the hours at which the season is zero.
            exposure = self.levels @ (factor * seen) / weight
            scaled = (recent + 0.1 * recent[-2] / (exposure[-2] + 1e-3)) / (exposure + 0.1)
            families += [
                (additive + effect, prior),
                (scaled[:, None] * ratio + (bottom + effect), prior),
            ]

            same, there = (each.view(shape)[-_SAME_PHASE:, phase] for each in (values, seen))
            same = same + (1 - there) * additive[-2] + effect
            weights = there * self.phase_weights[-same.shape[0] :] + 1e-9
            mean = (same * weights).sum(0) / weights.sum(0)
            median = soft_median(same, weights, spread + 1e-3)
            found.offer(torch.stack([same[-1], median, mean]), prior - 3)
            if index == 0:
                extremes = torch.stack([same.amin(0), same.amax(0)])
            else:
                found.terms += [Term(same.amin(0) - mean), Term(same.amax(0) - mean)]
            blur = profiler.blur[phase]
            found.terms += [
                Term(profile.recent[phase], 0.1),
                Term(own),
                Term(blur @ profile.added - own),
            ]
            found.spreads += [spread, blur @ profile.spread]
            found.by_step.append(there[-1:])
            found.by_window.append(torch.stack([2 * profile.trust - 1, 2 / (1 + profile.repeats)]))

        unexplained = rest.lerp(before, self.unproven) if self.unproven else rest
        sigma, liking = self._errors(found, unexplained, rows, steps)
        for anchors, prior in families:
            found.offer(anchors, liking + prior)
        quick, slow = self.slopes(rest, seen)
        found.terms += [Term(quick * damped, 0.1), Term(slow * damped, 0.4)]
        return sigma, extremes

    def _errors(
        self, found: Findings, rest: Tensor, rows: Rows, steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each step's likely error, and logits for the levels, if noise lies on a random walk."""
        seen, sizes = rows.seen, []
        for lag, weights in ((1, self.near_weights), (self.far, self.far_weights)):
            both = seen[lag:] * seen[:-lag]
            change = (rest[lag:] - rest[:-lag]).abs() * both
            hint = 0.3 * weights[:, -1:]  # a window with few pairs leans on its own scale
            sizes.append((weights @ change + 0.3 * hint) / (weights @ both + hint) + rows.least)
        near, far = (each.mean(0).square() for each in sizes)
        walk = (far - near).clamp(min=0) / (self.far - 1) + 0.002 * near
        noise = ((near - walk) / 2).clamp(min=0) + 0.02 * near
        silent = silent_rows(seen)
        sigma = (noise + walk * (steps[:, None] + 1 + silent.clamp(max=4 * self.far))).sqrt()
        best = (1 + 3 * noise / walk).log() / 2  # the log of the number of rows to average

        stray = self.levels[1:3] @ (rest - self.levels[3] @ rest).abs()
        relative = torch.cat([sizes[0], sizes[1][:1], stray]) / (sizes[1][1] + 1e-4)
        count = seen.sum(0)
        facts = [best - 1.5, silent.log1p() / 2, count / seen.shape[0], 2 * (1 + count).rsqrt()]
        found.by_window += [0.7 * (relative + 0.02).log(), torch.stack(facts)]
        return sigma, -torch.square(self.log_sizes - best)
