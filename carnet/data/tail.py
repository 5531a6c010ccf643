"""The last rows of a panel, at a cost that hardly depends on how many come before."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from carnet.data.clock import Clock
from carnet.data.frames import to_panel
from carnet.data.missing import forward_fill, mask_markers
from carnet.data.panel import Panel


def to_tail(
    data: Any,
    rows: int,
    *,
    timezone: str | None = None,
    clock: Clock | None = None,
    channels: Sequence[str] | None = None,
    markers: np.ndarray | None = None,
) -> tuple[Panel, np.ndarray]:
    """The last `rows` rows of `to_panel(data, ...)`, or all if it has fewer, and the same filled.

    The panel has NaN where a value is missing or one of `markers`. The filled values carry each
    channel's last observation forward, from however long before the tail.
    """
    panel = to_panel(data, timezone=timezone, clock=clock, channels=channels)
    values, notes = panel.values, []
    if markers is not None:
        values, notes = mask_markers(values, markers, panel.channels)
    skipped = max(0, len(panel) - rows)
    tail = replace(
        panel, values=values[skipped:], first=panel.first + skipped, notes=(*panel.notes, *notes)
    )
    return tail, forward_fill(values)[skipped:]
