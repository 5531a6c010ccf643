"""What a `Forecaster` tells its user, and the plain words for a fitted model."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress

from rich.console import Console
from rich.progress import Progress, TaskID

from carnet.data import Panel
from carnet.data.notes import counted, listed
from carnet.forecasting.fitting import Job
from carnet.forecasting.state import State


class Reporter:
    """This one, the default, turns notes into warnings. The commands' prints them, and more."""

    def notes(self, texts: Iterable[str]) -> None:
        for text in dict.fromkeys(texts):
            warnings.warn(text, stacklevel=_depth_of_caller())

    def planned(self, job: Job) -> None:
        self.notes((*job.panel.notes, *job.notes))

    def fitted(self, state: State) -> None:
        if state.validation.baseline_wins:
            name = state.validation.naive_name
            self.notes([f"The baseline, {name}, did better than the model on the held-out rows."])

    @contextmanager
    def progress(self) -> Iterator[Callable[[str, int, int], None]]:
        """A function of a label, the steps done and all steps, that draws a bar on a terminal."""
        console = Console(stderr=True)
        bar, tasks = Progress(console=console, transient=True), list[TaskID]()
        with ExitStack() as stack:

            def advance(label: str, done: int, total: int) -> None:
                if console.is_terminal:
                    if not tasks:
                        tasks.append(stack.enter_context(bar).add_task(label))
                    bar.update(tasks[0], description=label, completed=done, total=total)

            yield advance


def describe(state: State) -> dict[str, str]:
    """What a model uses and how well it did, under a heading each."""
    facts, scores = state.facts(), state.validation
    lines = {"Seasons": _joined(facts.seasons) or "none"}
    columns = state.recent.columns
    known = [name for name in facts.known if name in columns.known]
    inputs = {"known in advance": known, "past only": facts.past}
    uses = [f"{role}: {listed(names)}" for role, names in inputs.items() if names]
    if len(known) < len(facts.known):
        uses.append(f"the holidays of {columns.holidays}")
    if uses:
        lines["Inputs"] = "; ".join(uses)
    members = [words + f" ({weight:.0%})" * (weight < 1) for words, weight in facts.members]
    reach = counted(state.layout.lookback, "step")
    lines["Model"] = f"{_joined(members)}, reading the last {reach}"
    verdict = compare(scores.loss, scores.naive_loss)
    lines["Accuracy"] = f"on the held-out rows, {verdict} ({scores.naive_name})"
    return lines


def changes(before: Panel, after: Panel) -> list[str]:
    """Name the series that an update added, which come last, and those that it left behind."""
    count = len(before.channels)
    stood = after.ends[:count] == before.ends
    behind = stood & (before.ends == before.ends.max()) & (not stood.all())
    series = {
        "New to the model: {}.": after.channels[count:],
        "No new rows for {}. Each is forecast from its own last row.": [
            *compress(before.channels, behind)
        ],
    }
    return [text.format(listed(names)) for text, names in series.items() if names]


def compare(error: float, baseline: float) -> str:
    """A model's error against the baseline's."""
    if math.isnan(error) or math.isnan(baseline):
        return "no value could be compared with the baseline"
    if error == baseline or (baseline and abs(error / baseline - 1) < 0.005):
        return "the same error as the baseline"
    if not baseline:
        return "more error than the exact baseline"
    direction = "less" if error < baseline else "more"
    return f"{abs(error / baseline - 1):.0%} {direction} error than the baseline"


def readable(value: float) -> str:
    """Three significant digits, or a larger number's whole part."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _joined(words: Iterable[str]) -> str:
    *others, last = [*words] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def _depth_of_caller() -> int:
    """The `stacklevel` at which our caller's warning points at the user's own line."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("carnet."):
        frame, depth = frame.f_back, depth + 1
    return depth
