"""What a run tells its user. It goes to stderr, so that stdout holds only the result."""

import sys
from collections.abc import Iterable

import numpy as np

from carnet.data import Panel
from carnet.data.notes import counted, listed
from carnet.forecasting.fitting import Job
from carnet.forecasting.naive import Comparison
from carnet.forecasting.state import State
from carnet.training import ranks


def say(label: str, text: object) -> None:
    if ranks.rank() == 0:
        print(f"{label + ':':<12}{text}", file=sys.stderr, flush=True)


def notes(texts: Iterable[str], told: Iterable[str] = ()) -> None:
    for text in texts:
        if text not in told:
            say("Note", text)


def data(panel: Panel) -> None:
    rows = counted(len(panel), "row")
    if panel.clock:
        first, last = panel.stamps(np.array([0, len(panel) - 1]))
        zone = f" in {panel.clock.timezone}" if panel.clock.timezone else ""
        say("Time", f"column {panel.form.time_name!r}{zone}, a step of {panel.clock.step}")
        say("Rows", f"{len(panel):,}, from {first} to {last}")
    else:
        say("Time", f"no time column, so the {rows} are counted from 0")
    say("Channels", f"{len(panel.channels):,}: {listed(panel.channels)}")
    notes(panel.notes)


def plan(job: Job) -> None:
    if job.settings.targets is not None:
        say("Targets", listed(job.panel.channels[target] for target in job.targets))
    cycle = counted(job.config.cycle, "step")
    found = f"{cycle}, found in the training rows" if job.config.cycle > 1 else "none found"
    say("Cycle", f"{cycle}, as given" if job.settings.cycle else found)
    held = len(job.panel) - job.training_rows
    say("Training", f"on {job.training_rows:,} rows, with {held:,} more held out, on {job.device}")
    if job.parallel.count > 1:
        say("Ranks", f"{job.parallel.count}, split by {job.parallel.mode}")


def fitted(state: State) -> None:
    kept = ", ".join(candidate.name for candidate in state.candidates if candidate.kept)
    width, lookback = state.model.members[0].config.d_model, state.model.lookbacks[-1]
    say("Model", f"look-back {lookback}, width {width}, the mean of: {kept}")
    say("Validation", comparison(state.validation))
    targets = state.model.targets
    if len(constant := targets[state.model.scaler.deviation[targets] == 0]):
        names = listed(state.recent.channels[each] for each in constant)
        say("Note", f"Left {names} out of the validation error: constant or empty in the fit.")
    if state.validation.mse > state.validation.naive_mse:
        say("Note", "Seasonal-naive did better than the model on the held-out rows.")


def comparison(scores: Comparison) -> str:
    if np.isnan(scores.mse):
        return "no value could be scored"
    return (
        f"MSE {scores.mse:.4g} and MAE {scores.mae:.4g}, standardised; seasonal-naive "
        f"({counted(scores.naive_period, 'step')}) has {scores.naive_mse:.4g} and "
        f"{scores.naive_mae:.4g}"
    )
