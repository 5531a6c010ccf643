"""What a run tells its user. It goes to stderr, so that stdout holds only the result."""

import sys
from collections.abc import Iterable

import numpy as np

from carnet.data import Panel
from carnet.data.notes import counted, listed
from carnet.forecasting.fitting import Job
from carnet.forecasting.presentation.reporting import Reporter, describe
from carnet.forecasting.state import State
from carnet.training import ranks


class Printer(Reporter):
    """Prints each note once, and each stage of a fit."""

    def __init__(self) -> None:
        self.told: set[str] = set()

    def notes(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.told:
                self.told.add(text)
                say("Note", text)

    def planned(self, job: Job) -> None:
        super().planned(job)
        if targets := job.settings.target_names():
            say("Targets", listed(targets))
        say("Training", f"on {job.device}, validating on the last {counted(job.held_rows, 'row')}")
        if job.parallel.count > 1:
            say("Ranks", f"{job.parallel.count}, split by {job.parallel.mode}")

    def fitted(self, state: State) -> None:
        for label, text in describe(state).items():
            say(label, text)
        super().fitted(state)


def say(label: str, text: object) -> None:
    if ranks.rank() == 0:
        print(f"{label + ':':<12}{text}", file=sys.stderr, flush=True)


def data(panel: Panel) -> None:
    if panel.clock:
        first, last = panel.stamps(np.array([panel.first.min(), panel.ends.max() - 1]))
        zone = f" in {panel.clock.timezone}" if panel.clock.timezone else ""
        say("Time", f"column {panel.form.time_name!r}{zone}, a step of {panel.clock.step}")
        lengths = " to ".join(f"{n:,}" for n in sorted({int(panel.lengths.min()), len(panel)}))
        say("Rows", f"{lengths}, from {first} to {last}")
    else:
        say("Time", f"no time column, so the {counted(len(panel), 'row')} are counted from 0")
    say("Series", f"{len(panel.channels):,}: {listed(panel.channels)}")
