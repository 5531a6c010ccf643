"""Find the length of the pattern that a series repeats.

Raw autocorrelation mistakes trends and random walks for cycles. So the series is whitened first:
its spectrum is divided by its own running median, which flattens noise of any colour and leaves
only sharp lines standing. A length is then scored by the autocorrelation at all of its multiples.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from carnet.data import Panel

MAX_CHANNELS = 128  # an even sample of the channels votes
MAX_ROWS = 65_536  # the latest rows vote, or as many more as a calendar cycle needs
MAX_UNEXPECTED = 4096  # the longest cycle that neither the calendar nor a shorter cycle suggests
MAX_MULTIPLE = 12  # how many times longer one round may make a cycle, unless the calendar agrees

# Standard errors by which a length must stand out. The search over all lengths has thousands of
# chances to be fooled, and the calendar has a few.
EXPECTED, UNEXPECTED = 3.0, 6.5

LONE_LINE = 20.0  # times its background, for one line to prove a calendar length

_ECHO = 0.4  # squared changes over a season, as a share of those within it, that show it recurs
_HARMONICS = 3
_NEIGHBOURS = 16  # half-bins on each side that give a frequency its background


def find_cycle(values: np.ndarray, calendar: Sequence[int] = ()) -> int:
    """The cycle of `values` [rows, channels] in steps, or 1 where nothing repeats.

    `calendar` holds the lengths that the time step suggests, such as 24 and 168 for hours. Each
    round removes the pattern found so far and looks for a multiple in what is left, so a day
    grows into a week only when the weekdays really differ.
    """
    changes = _changes(values[-max((MAX_ROWS, *(4 * length for length in calendar))) :])
    rows = changes.shape[1]
    cycle = 1
    while changes.size:
        expected = [*calendar, 7 * cycle] if cycle > 1 else calendar
        longest = min(rows // 3, cycle * MAX_MULTIPLE if cycle > 1 else MAX_UNEXPECTED)
        bars = dict.fromkeys(range(2 * cycle, longest + 1, cycle), UNEXPECTED)
        bars |= {w: EXPECTED for w in expected if cycle < w <= rows // 2 and w % cycle == 0}
        found = _strongest(_without(changes, cycle), cycle, bars) if bars else None
        if found is None:
            break
        cycle = found
    return cycle


def panel_cycle(panel: Panel) -> int:
    """The cycle of an even sample of the series that are not much shorter than the longest."""
    long = np.flatnonzero(2 * panel.lengths >= len(panel))
    voters = long[:: -(-len(long) // (4 * MAX_CHANNELS))]
    ticks = panel.ends[voters] + np.arange(-len(panel), 0)[:, None]
    return find_cycle(panel.at(voters, ticks), panel.clock.cycles() if panel.clock else [])


def begins_to_repeat(panel: Panel, steps: int) -> bool:
    """Whether a small `panel` with under two seasons of `steps` starts its second as its first."""
    shares, pairs = [], 0
    for series, ticks in enumerate(map(np.arange, panel.first, panel.ends)):
        values = panel.at(series, ticks)
        time = np.flatnonzero(np.isfinite(values))
        lags = time[:, None] - time
        within = (lags > 0) & (lags < steps)
        if within.any() and (lags == steps).any() and (span := np.ptp(values[time])):
            values = (values[time] - values[time].min()) / span
            rest = values - np.polyval(np.polyfit(time, values, 1), time)
            changes = np.square(rest[:, None] - rest) + 1e-12  # a straight line has no season
            shares.append(changes[lags == steps].mean() / changes[within].mean())
            pairs += int(np.count_nonzero(lags == steps))
    # A few pairs often agree by chance, so they must agree more closely.
    return bool(shares) and bool(np.median(shares) < _ECHO * min(pairs / 5, 1))


def _changes(values: np.ndarray) -> np.ndarray:
    """Step-to-step changes [channels, rows - 1] of a sample of channels, each of unit variance."""
    steps = np.arange(len(values))
    varying = np.flatnonzero(np.fmax.reduce(values) > np.fmin.reduce(values))
    voters = []
    for channel in varying[:: max(1, -(-len(varying) // MAX_CHANNELS))]:
        seen = np.isfinite(values[:, channel])
        change = np.diff(np.interp(steps, steps[seen], values[seen, channel]))
        limit = 4 * np.quantile(np.abs(change[change != 0]), 0.99, method="lower")
        change = change.clip(-limit, limit)  # a wild value would drown every line
        if change.std() > 1e-2 * abs(change.mean()):  # a straight line repeats only its rounding
            voters.append((change - change.mean()) / change.std())
    return np.array(voters).reshape(len(voters), len(values) - 1)


def _without(changes: np.ndarray, cycle: int) -> np.ndarray:
    """`changes` less each channel's mean at each phase of `cycle`."""
    channels, rows = changes.shape
    phase = np.arange(rows) % cycle
    sums = np.pad(changes, ((0, 0), (0, -rows % cycle))).reshape(channels, -1, cycle).sum(1)
    return changes - (sums / np.bincount(phase))[:, phase]


def _strongest(changes: np.ndarray, cycle: int, bars: dict[int, float]) -> int | None:
    """The multiple of `cycle` that stands out most among those that clear their bar."""
    rows = changes.shape[1]
    edge = np.minimum(np.arange(1, rows + 1), np.arange(rows, 0, -1))
    tapered = changes * np.sin(np.pi / 2 * np.minimum(edge / (0.1 * rows), 1)) ** 2
    lines = _whitened_spectrum(tapered)
    noise = max(lines.clip(max=6).std(), 0.3)
    autocorrelation = np.fft.irfft(lines - 1)[:rows]

    def power(length: int) -> float:
        """A comb over the lags, which equals the power above background at the harmonics."""
        return length * (autocorrelation[::length].sum() - autocorrelation[0] / 2)

    scores = {}
    for length, bar in bars.items():
        excess = power(length) - power(cycle)
        # A few harmonics have a heavier tail than many, and each one costs weights to learn.
        if excess > bar * noise * (np.sqrt(length / 2) + 2.5) + 0.1 * length:
            scores[length] = excess / length**0.75  # short first: a later round may multiply it
    if not scores:
        calendar = [length for length, bar in bars.items() if bar == EXPECTED]
        return _smooth(lines, calendar) if cycle == 1 else None
    best = max(scores, key=scores.__getitem__)
    # Lengths that drift apart by less than half a turn over all rows score alike.
    alike = [length for length in bars if abs(rows / length - rows / best) < 0.5]
    expected = [length for length in alike if bars[length] == EXPECTED]
    harmonic = 1 + int(lines[2 * rows * np.arange(1, best // 2 + 1) // best].argmax())
    return expected[0] if expected else _exact(changes, tapered, alike, harmonic)


def _smooth(lines: np.ndarray, lengths: list[int]) -> int | None:
    """The shortest of `lengths` with a peak of its own at one of its first harmonics.

    A long, smooth cycle has no other lines, and the comb drowns them in its empty harmonics.
    """
    rows = len(lines) - 1
    for length in sorted(lengths):
        for harmonic in range(1, min(_HARMONICS, length // 2) + 1):
            at = 2 * rows * harmonic / length
            first = max(round(at) - 3, 0)
            peak = first + int(lines[first : round(at) + 4].argmax())
            if abs(peak - at) < 1 and lines[peak] > LONE_LINE:
                return length
    return None


def _exact(changes: np.ndarray, tapered: np.ndarray, lengths: list[int], harmonic: int) -> int:
    """Choose among close `lengths` by their fit, or if that is not clear by one `harmonic`.

    The fit settles a sharp pattern. For a smooth one it is mostly noise.
    """
    turns = 2 * np.pi * harmonic * np.arange(changes.shape[1])
    power, misfit = {}, {}
    for length in lengths:
        waves = np.stack([np.cos(turns / length), np.sin(turns / length)], 1)
        power[length] = np.square(tapered @ waves).sum()
        misfit[length] = np.square(_without(changes, length)).sum() / (len(turns) - length)
    tuned, fitting = max(power, key=power.__getitem__), min(misfit, key=misfit.__getitem__)
    chance = 5 * np.sqrt(2 * tuned) / len(turns)
    return fitting if misfit[fitting] < (1 - chance) * misfit[tuned] else tuned


def _whitened_spectrum(changes: np.ndarray) -> np.ndarray:
    """Power over background at each half-bin [rows + 1]: about 1 for noise of any colour."""
    rows = changes.shape[1]
    power = (np.abs(np.fft.rfft(changes, 2 * rows)) ** 2).mean(0) / rows
    around = sliding_window_view(np.pad(power, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
    background = np.median(around, axis=1)
    # A trend piles its power against frequency zero. A line must also top what lies below it.
    for k in range(min(_NEIGHBOURS, len(power))):
        background[k] = max(background[k], np.quantile(power[: k + 1], 0.25))
    # The floors keep rounding, and the leakage around a noiseless line, from shaping the result.
    lines = power / np.maximum(background, 3e-3 * around.max(1) + 1e-4)
    return lines / max(lines.clip(max=6).mean(), 1)
