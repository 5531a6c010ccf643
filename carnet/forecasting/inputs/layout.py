"""What a model reads: how far back, which seasons, and which waves of the calendar."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from carnet.data import Clock
from carnet.data.time.clock import DAY, WEEK

LONGEST_SEASON = 400  # steps; a longer one is read at a few distant rows and not as a whole
LONGEST_WINDOW = 1200
NEIGHBOURS = 3  # the rows around a distant one, and as many before that year's cutoff
_YEAR = 365.2425 * DAY
_ERA = 400  # years after which the calendar repeats


class Season(NamedTuple):
    name: str  # such as "week"
    steps: int  # a year is rounded to whole weeks, so that weekdays meet
    repeats: int  # how many of them are read
    exact: float  # its true length in steps

    def wave(self, harmonic: int) -> "Wave":
        lengths = 1 if self.exact == self.steps else _ERA
        return Wave(harmonic * lengths, round(lengths * self.exact))


class Wave(NamedTuple):
    """A sine of the calendar, in whole numbers so that its phase is exact at any date."""

    turns: int
    steps: int  # in which it makes them


class Lead(NamedTuple):
    """A past input that runs ahead of the series, and so is known for some steps to come."""

    column: int  # among the past inputs
    lag: int
    persistence: float  # the share of its distance from its mean that a step leaves


@dataclass(frozen=True)
class Layout:
    horizon: int
    lookback: int  # the most rows that a forecast reads
    window: int  # the rows read as a whole: a multiple of each of `near`, padded past `lookback`
    cycle: int  # the pattern that the data showed, or 1
    near: tuple[Season, ...] = ()  # shortest first, and each a multiple of the one before
    distant: tuple[Season, ...] = ()
    waves: tuple[Wave, ...] = ()
    day: int = 0  # steps in a day if the weekday is an input, or else 0
    week: int = 0
    leads: tuple[Lead, ...] = ()
    wall_clock: bool = False  # whether rows are counted by position, and not by elapsed time
    unproven: float = 0.0  # the share of the longest near season's pattern that counts as error

    @property
    def seasons(self) -> tuple[Season, ...]:
        return *self.near, *self.distant

    @property
    def shortest_season(self) -> int:
        return self.seasons[0].steps if self.seasons else 1

    @property
    def kept_rows(self) -> int:
        """The rows needed to score every window that a new row completes."""
        return max(self.lookback, self.window) + self.horizon

    @property
    def period(self) -> int:
        """The steps after which every input made from the position repeats."""
        lengths = [each.steps for each in self.near] + [each.steps for each in self.waves]
        return math.lcm(self.cycle, self.week or 1, *lengths)


def calendar_seasons(clock: Clock | None) -> list[Season]:
    """The day, week and year in steps of `clock`, as far as they are longer than a step."""
    if clock is None or clock.unit == "count":
        return []
    if clock.unit == "month":
        whole = clock.size < 12 and 12 % clock.size == 0
        return [Season("year", 12 // clock.size, 0, 12 / clock.size)] if whole else []
    if clock.unit == "microsecond":
        spans = {"day": DAY, "week": WEEK}
        whole_steps = {name: divmod(span, clock.size) for name, span in spans.items()}
        lengths = {name: steps for name, (steps, rest) in whole_steps.items() if not rest}
        per_year = _YEAR / clock.size
    else:
        cycles = clock.cycles()
        lengths = dict(zip(("week", "day"), cycles[::-1], strict=False))
        per_year = cycles[-1] * _YEAR / WEEK
    seasons = [Season(name, steps, 0, steps) for name, steps in lengths.items() if steps > 1]
    week = lengths.get("week", 1)
    if per_year >= 2:
        exact = round(_ERA * per_year) / _ERA
        seasons.append(Season("year", week * round(per_year / week), 0, exact))
    return sorted(seasons, key=lambda season: season.steps)


def choose_layout(
    clock: Clock | None,
    lengths: np.ndarray,
    horizon: int,
    cycle: int,
    only_cycle: bool,
    lookback: int | None,
    without: Season | None = None,
) -> Layout:
    """The layout for series of these `lengths`, in which `cycle` was found or asked for.

    The calendar's seasons need no proof. With `only_cycle`, those that do not divide it are left.
    So is the season `without`.
    """
    rows = int(lengths.max())
    reach = min(lookback or rows, rows)
    seasons = _seasons(clock, cycle, only_cycle)
    seasons = [each for each in seasons if not without or each.name != without.name]
    near: list[Season] = []
    distant: list[Season] = []
    for season in (each for each in seasons if each.steps <= min(reach, rows - 1)):
        nested = not near or season.steps % near[-1].steps == 0
        slow = season.name == "year" and season.steps > 60
        if nested and season.steps <= LONGEST_SEASON and not slow:
            near.append(season)
        elif len(distant) < 2:
            distant.append(season)

    longest = near[-1].steps if near else 1
    wanted = max(4 * horizon, 4 * longest, 8 * (near[0].steps if near else 1), 48)
    if clock is None or clock.unit != "month":
        wanted = max(wanted, 112)
    wanted = min(lookback or wanted, reach, LONGEST_WINDOW * (4 if lookback else 1))
    window = longest * max(math.ceil(max(wanted, 4) / longest), 1)
    near = [season._replace(repeats=window // season.steps) for season in near]
    distant = [each._replace(repeats=min(3, reach // each.steps)) for each in distant]
    furthest = [each.repeats * each.steps + NEIGHBOURS * longest for each in distant]

    named = {season.name: season for season in seasons}
    waves: list[Wave] = []
    for season in seasons:
        if season.name != "week" and rows >= 1.9 * season.exact:
            harmonics = 2 if season.name == "year" and season.steps > 400 else 4
            count = min(harmonics, season.steps // 2)
            waves += [season.wave(harmonic) for harmonic in range(1, count + 1)]
    if "year" in named and 250 <= named["year"].steps <= 366 and rows >= named["year"].steps:
        waves += [named["year"].wave(harmonic) for harmonic in (12, 24)]  # the day of the month
    week = named["week"].steps if "week" in named and rows >= 2 * named["week"].steps else 0
    day = named["day"].steps if "day" in named else 1
    if cycle == 1 and near and near[0].name == "year":
        cycle = near[0].steps
    return Layout(
        horizon=horizon,
        lookback=lookback or min(max([window, *furthest]), rows),
        window=window,
        cycle=cycle,
        near=tuple(near),
        distant=tuple(distant),
        waves=tuple(waves),
        day=day if week else 0,
        week=week,
    )


def _seasons(clock: Clock | None, cycle: int, only_cycle: bool) -> list[Season]:
    seasons = calendar_seasons(clock)
    if only_cycle:
        seasons = [
            each
            for each in seasons
            if cycle in (round(each.exact), each.steps * (cycle // each.steps))
        ]
    known = {steps for each in seasons for steps in (each.steps, round(each.exact))}
    own = [cycle // 7, cycle] if not seasons and cycle % 7 == 0 and cycle >= 28 else [cycle]
    seasons += [Season(f"{n:,} steps", n, 0, n) for n in own if n > 1 and n not in known]
    return sorted(seasons, key=lambda season: season.steps)
