"""Users' frames and files as regular float64 series, and forecasts back in the users' form.

    panel = to_panel(data, Columns.of(known="price"))  # .values, .known, .past, .clock, .notes
    markers = find_markers(panel.before(held_out))     # decided on training rows alone
    windows = mask_markers(panel, markers).at(series, ticks)

A model keeps `recent = panel.tail(rows)`, which `pack` and `unpack` save, and predicts with

    panel = with_future(to_panel(data, like=recent, last=lookback), horizon, future)
    answer = forecast_frame(panel, forecast, bands={80: (low, high)})

`append` adds new rows to a panel, and `backtest_frame` lays out many windows with their truth.

`read_table(path, **options)` reads a file as a Table, which goes wherever a frame does.
`read_series` reads it as a tidy frame, and `write_frame` writes a result to a path or a stream.
"""

from carnet.data.extending import append, is_bare_header, with_future
from carnet.data.files.reading import read_series, read_table
from carnet.data.files.writing import check_format, write_frame
from carnet.data.frames import to_panel
from carnet.data.missing import MARKERS, find_markers, forward_fill, mask_markers
from carnet.data.packing import pack, unpack, unpack_v1
from carnet.data.panel import Columns, Covariate, Form, Panel
from carnet.data.ragged import Ragged
from carnet.data.results import backtest_frame, forecast_frame, series_frame
from carnet.data.table import Table
from carnet.data.time.clock import Clock

__all__ = [
    "MARKERS",
    "Clock",
    "Columns",
    "Covariate",
    "Form",
    "Panel",
    "Ragged",
    "Table",
    "append",
    "backtest_frame",
    "check_format",
    "find_markers",
    "forecast_frame",
    "forward_fill",
    "is_bare_header",
    "mask_markers",
    "pack",
    "read_series",
    "read_table",
    "series_frame",
    "to_panel",
    "unpack",
    "unpack_v1",
    "with_future",
    "write_frame",
]
