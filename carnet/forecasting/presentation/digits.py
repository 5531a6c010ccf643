"""How many decimals a forecast deserves in a file that people read."""

import numpy as np

_MOST_DECIMALS = 22  # 10**22 is the last power of ten that float64 holds exactly
_MOST_GIVEN = 9


def decimals(recent: np.ndarray) -> np.ndarray:
    """For each series of `recent` [series, rows], two decimals more than its values have.

    However the values were written, rounding keeps a thousandth of their range and drops what
    lies below a millionth of it, where the networks' float32 is noise.
    """
    given = np.full(len(recent), _MOST_DECIMALS)
    open_ = np.arange(len(recent))
    for count in range(_MOST_GIVEN + 1):
        values = recent[open_]
        with np.errstate(over="ignore"):
            exact = ((values.round(count) == values) | np.isnan(values)).all(1)
        given[open_[exact]] = count
        open_ = open_[~exact]
    span = np.nan_to_num(np.fmax.reduce(recent, 1) - np.fmin.reduce(recent, 1))
    leading = -np.floor(np.log10(np.where(span > 0, span, 1)))
    wanted = np.where(span > 0, np.clip(given + 2, leading + 3, leading + 6), given + 2)
    return np.maximum(wanted, 0)


def rounded(values: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    """`values` [..., series, horizon] with each series' own `decimals`."""
    scale = 10.0 ** np.minimum(decimals, _MOST_DECIMALS)[:, None]
    with np.errstate(over="ignore"):
        scaled = values * scale
    roundable = (decimals[:, None] <= _MOST_DECIMALS) & (np.abs(scaled) < 2**53)
    return np.where(roundable, np.rint(scaled) / scale + 0.0, values)  # + 0.0 turns -0.0 into 0.0
