"""Choose the split, the networks' sizes and the training from the data's length and width.

Nothing here depends on the device or the clock, so a job builds the same model everywhere.
"""

import math
from numbers import Real
from typing import Any

import numpy as np

from carnet.errors import CarnetError
from carnet.forecasting.inputs.layout import Layout
from carnet.forecasting.recipes.lessons import Schedule
from carnet.forecasting.settings import Settings, check_count
from carnet.model.config import CARNetConfig
from carnet.training.plan import Plan

RECENCY, LAST_RECENCY = 0.3, 0.8  # the power by which a later cutoff is likelier
LAST_RATE = 0.7  # of the first rate
_RATE = 3e-3
_WINDOWS, _STEPS = 256, 8  # in a training step, and of each one's horizon
_EPOCH = 8, 30  # the fewest and most training steps
_LEARNED, _AMPLE = 40, 400  # values from which training is trusted, and from which its bands are
_OVERFIT = 0.3  # the logarithm of how much too narrow bands are after training on very few values
_PAPER_ROWS, _TRUNK_ROWS = 96, 168
_ROWS_PER_STEP = 512, 2048  # the useful range of batch x channels in the paper's training


def held_rows(settings: Settings, lengths: np.ndarray, val_size: float | None) -> int:
    """How many of each series' last rows are held out. `val_size` is a count or a share."""
    horizon, rows = settings.horizon, int(lengths.max())
    lookback = settings.lookback or (
        _shortest_lookback(horizon) if settings.recipe == "paper" else 2
    )
    whole = settings.recipe == "paper"  # it takes whole windows only
    training = lookback + horizon + horizon // 4 if whole else lookback + 1
    if val_size is not None:
        if isinstance(val_size, Real) and 0 < val_size < 1:
            val_size = round(val_size * rows)
        check_count("val_size", val_size, least=horizon)
        held = int(val_size)
    elif whole:
        held = max(min(max(int(0.15 * rows), horizon + 39), rows // 3, rows - training), horizon)
    else:
        usual = int(np.sqrt(np.square(lengths).mean()))
        wanted = max(min(int(0.15 * usual), max(60 * horizon, 1000)), horizon + 24 // len(lengths))
        held = max(min(wanted, usual // 4, rows - training), 1)
    if rows < (needed := training + max(held, horizon)):
        mend = (
            "val_size" if val_size else "look-back or horizon" if settings.lookback else "horizon"
        )
        reads = f"a look-back of {lookback:,} and " * (whole or bool(settings.lookback))
        raise CarnetError(
            f"There are {rows:,} rows to fit on, but {reads}a horizon of {horizon:,} "
            f"need{'s' * (not reads)} at least {needed:,}. Use a smaller {mend}, or give more "
            "history."
        )
    return held


def choose_config(settings: Settings, width: int, **shape: Any) -> CARNetConfig:
    """A CARNet of this `shape`, about `width` wide unless the settings say otherwise."""
    heads = settings.heads or math.gcd(8, settings.d_model or 0, settings.d_core or 0)
    d_model = settings.d_model or heads * math.ceil(width / heads)
    return CARNetConfig(
        **shape,
        d_model=d_model,
        d_core=settings.d_core or heads * math.ceil(d_model / 2 / heads),
        d_ff=settings.d_ff or d_model,
        heads=heads,
        layers=settings.layers,
        instance_norm=settings.recipe == "paper"
        if settings.instance_norm is None
        else settings.instance_norm,
        embedding_dropout=settings.embedding_dropout,
        dropout=settings.dropout,
    )


def trunk_rows(settings: Settings, layout: Layout, rows: int) -> int:
    """How many of the window's rows the default's CARNet reads: few enough to train on them all."""
    return min(layout.window, settings.lookback or _TRUNK_ROWS, max(rows // 3, 2))


def choose_schedule(settings: Settings, layout: Layout, cutoffs: int, group: int) -> Schedule:
    """For so many `cutoffs` in all series, of which a sample holds `group`."""
    long = 2 if layout.window > 300 else 1  # a long window costs more than the steps after it
    steps = min(layout.horizon, _STEPS * long)
    windows = min(_WINDOWS // long, max(cutoffs // 4, 32))
    count = int(np.clip(_EPOCH[1] * (cutoffs / 20_000) ** 0.3, *_EPOCH))
    return Schedule(
        epochs=settings.epochs,
        patience=settings.patience,
        count=count * (4 if settings.full_effort else 1),
        samples=settings.batch_size or max(windows // group, 2),
        steps=steps,
        checks=max(count // 3, 2),
        rate=float(settings.learning_rate or _RATE),
        seed=settings.seed,
        precision=settings.precision,
    )


def last_epochs(best: int, one_pass: float, warm: bool) -> int:
    """How long to train on all rows, for a member that was at its best in epoch `best`.

    Nothing checks these epochs, so they are many only where `one_pass` over the data takes as many.
    """
    if warm:
        return best // 3 + 1
    return max(best // 2 + 1, min(2 * best + 1, round(1.5 * one_pass), 20))


def learned_share(values: int) -> float:
    """How much to keep of what members learned from so many `values`. A few they learn by heart."""
    return min(math.sqrt(values / _LEARNED), 1.0)


def unproven_share(layout: Layout, lengths: np.ndarray) -> float:
    """How much of the longest near season has come only once, in data too small to learn that from.

    There its pattern fits the rows whatever they are, and would leave no error to size a band by.
    """
    if not layout.near or lengths.sum() >= _AMPLE:
        return 0.0
    return max(2 - int(lengths.max()) / layout.near[-1].steps, 0.0)


def prior_stretch(values: int) -> float:
    """The logarithm of the stretch that bands need after training on so many `values`.

    Members learn their width from errors that they were fitted to, which are smaller than later
    ones. Where that matters, too few rows are held out for the calibration to find it.
    """
    return _OVERFIT * max(1 - values / _AMPLE, 0.0)


def paper_lookback(settings: Settings, training_rows: int, cycle: int) -> int:
    # Instance norm takes the level from the look-back, and part of a day gives a biased one.
    two_days = 2 * (cycle // 7 if cycle % 7 == 0 else cycle)
    wanted = two_days if _PAPER_ROWS < two_days <= 336 else _PAPER_ROWS
    room = (training_rows - settings.horizon) // 4
    return settings.lookback or max(min(wanted, room), _shortest_lookback(settings.horizon))


def paper_width(channels: int, windows: int) -> int:
    examples = windows * channels
    return 64 if examples < 250_000 or channels > 2000 else 128 if examples < 4_000_000 else 256


def paper_plan(settings: Settings, config: CARNetConfig, windows: int) -> Plan:
    # The schedule counts epochs, so short data needs small batches to get enough steps: 200 an
    # epoch where a step still has rows to average over, and otherwise 32.
    few, many = (rows // config.channels for rows in _ROWS_PER_STEP)
    batch_size = max(min(32, many, max(windows // 200, few), windows // 32), 1)
    # 0.001 suits widths from 64 to 128. Narrower models need more, and wider ones bear less.
    width = max(config.d_model, 16)
    rate = 1e-3 * min(max(width, 64), 128) / width
    return Plan(
        epochs=settings.epochs,
        patience=settings.patience,
        batch_size=min(settings.batch_size or batch_size, windows),
        learning_rate=float(settings.learning_rate or rate),
        seed=settings.seed,
        precision=settings.precision,
    )


def _shortest_lookback(horizon: int) -> int:
    return min(max(horizon // 2, 2), _PAPER_ROWS)
