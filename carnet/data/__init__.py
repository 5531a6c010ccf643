"""Users' frames and files as a regular float64 panel, and forecasts back in the users' form.

    panel = to_panel(data, timezone=None)       # .values [N, C], .channels, .clock, .notes
    markers = find_markers(panel.values[:cut])  # bool [C, 3], decided on training rows alone
    values, notes = mask_markers(panel.values, markers, panel.channels)
    filled = forward_fill(values)               # still NaN before a channel's first observation
    phase = panel.positions() % cycle           # candidates for `cycle`: panel.clock.cycles()

A model keeps `panel.clock.to_dict()`, `panel.channels` and `markers`, and predicts with

    tail, filled = to_tail(data, lookback, clock=clock, channels=channels, markers=markers)
    phase = tail.positions(np.array([len(tail)])) % cycle    # of the first forecast step
    answer = forecast_frame(tail, forecast, bands={80: (low, high)})

`backtest_frame` lays out many windows with their truth and cutoffs. Data with no timestamps has
`clock=None` and counts rows from 0: move it with `dataclasses.replace(panel, first=...)`.
`to_panel` and `to_tail` also take a Panel, and keep its form and notes.

`read_panel(path, **options)` reads a file as a Panel with its markers still in it, `read_series`
as a wide frame without them, and `write_frame` writes a result to a path or a text stream.
"""

from carnet.data.clock import Clock
from carnet.data.files import read_panel, read_series
from carnet.data.frames import to_panel
from carnet.data.missing import MARKERS, find_markers, forward_fill, mask_markers
from carnet.data.panel import Form, Panel
from carnet.data.results import backtest_frame, forecast_frame
from carnet.data.tail import to_tail
from carnet.data.writing import check_format, write_frame

__all__ = [
    "MARKERS",
    "Clock",
    "Form",
    "Panel",
    "backtest_frame",
    "check_format",
    "find_markers",
    "forecast_frame",
    "forward_fill",
    "mask_markers",
    "read_panel",
    "read_series",
    "to_panel",
    "to_tail",
    "write_frame",
]
