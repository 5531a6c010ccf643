"""Choose the split, look-back, model size and training plan from the data's length and width.

Nothing here depends on the device, so a job builds the same model everywhere.
"""

import math
from numbers import Real

from carnet.errors import CarnetError
from carnet.forecasting.settings import Settings, check_count
from carnet.model.config import CARNetConfig
from carnet.training.plan import Plan

LOOKBACK, LONG_LOOKBACK = 96, 336
_ROWS_PER_STEP = 512, 2048  # the useful range of batch x channels


def validation_rows(settings: Settings, rows: int, val_size: float | None) -> int:
    """How many of the last `rows` are held out. `val_size` is a count, or a share below 1."""
    horizon = settings.horizon
    lookback = settings.lookback or _shortest_lookback(horizon)
    training = lookback + horizon + horizon // 4
    if val_size is None:
        held = max(min(max(int(0.15 * rows), horizon + 39), rows // 3, rows - training), horizon)
    else:
        if isinstance(val_size, Real) and 0 < val_size < 1:
            val_size = round(val_size * rows)
        check_count("val_size", val_size, least=horizon)
        held = int(val_size)
    if rows < training + held:
        mend = (
            "val_size" if val_size else "look-back or horizon" if settings.lookback else "horizon"
        )
        raise CarnetError(
            f"There are {rows:,} rows to fit on, but a look-back of {lookback:,} and a horizon of "
            f"{horizon:,} need at least {training + held:,}. Use a smaller {mend}, or give more "
            "history."
        )
    return held


def choose_lookbacks(settings: Settings, training_rows: int, cycle: int) -> list[int]:
    """The look-back to use, and after it any longer one that the recipe may try."""
    if settings.lookback:
        return [settings.lookback]
    room = training_rows - settings.horizon
    # Instance norm takes the level from the look-back, and part of a day gives a biased one.
    two_days = 2 * (cycle // 7 if cycle % 7 == 0 else cycle)
    wanted = two_days if LOOKBACK < two_days <= LONG_LOOKBACK else LOOKBACK
    lookback = max(min(wanted, room // 4), _shortest_lookback(settings.horizon))
    worth_trying = 2 * lookback <= LONG_LOOKBACK <= room // 10
    return [lookback, LONG_LOOKBACK] if worth_trying else [lookback]


def choose_config(
    settings: Settings, channels: int, lookback: int, cycle: int, windows: int
) -> CARNetConfig:
    examples = windows * channels
    width = 64 if examples < 250_000 or channels > 2000 else 128 if examples < 4_000_000 else 256
    heads = settings.heads or math.gcd(8, settings.d_model or 0, settings.d_core or 0)
    d_model = settings.d_model or heads * math.ceil(width / heads)
    return CARNetConfig(
        channels=channels,
        lookback=lookback,
        horizon=settings.horizon,
        cycle=cycle,
        d_model=d_model,
        d_core=settings.d_core or heads * math.ceil(d_model / 2 / heads),
        d_ff=settings.d_ff or d_model,
        heads=heads,
        layers=settings.layers,
        instance_norm=True if settings.instance_norm is None else settings.instance_norm,
        embedding_dropout=settings.embedding_dropout,
        dropout=settings.dropout,
    )


def choose_plan(settings: Settings, config: CARNetConfig, windows: int) -> Plan:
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
    return min(max(horizon // 2, 2), LOOKBACK)
