import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench.speed import contenders, counts, parts, timing
from bench.speed.__main__ import PARTS, main
from bench.speed.contenders import contender
from bench.speed.report import report
from bench.speed.results import Result, Results
from bench.speed.shapes import SHAPES
from carnet import CarnetError
from carnet.kernels.dispatch import Operation
from carnet.model import forward

CPU, TINY = torch.device("cpu"), SHAPES["Tiny"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    for name in ("BURST", "PATIENCE"):
        monkeypatch.setattr(timing, name, 0)
    monkeypatch.setattr(parts, "peaks", lambda *_: timing.Peaks(1e11, 1e10))


@pytest.fixture
def traced(monkeypatch):
    """The yardstick must be one graph, but generating its code would take minutes."""
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, options, **rest: compile(f, backend="eager", **rest)
    )
    yield
    torch.compiler.reset()


def test_contenders_forecast_and_score_alike(traced, monkeypatch):
    monkeypatch.setitem(contenders.SCORING_ROWS, "cpu", (35, 1000))  # 6 batches of 7, and one
    series = TINY.series(CPU)
    fused = contender("fused", TINY, series)
    forecast, errors = fused.forward()(), fused.scorers()[0]()
    for name in ("yardstick", "eager"):
        stock = contender(name, TINY, series)
        torch.testing.assert_close(stock.forward()(), forecast)
        assert [score() for score in stock.scorers()] == [pytest.approx(errors, rel=1e-5)] * 2


def test_every_step_makes_the_same_updates_past_an_epoch(traced, monkeypatch):
    monkeypatch.setattr(contenders, "EPOCH", 2)
    shape = TINY.resized(channels=1, embedding_dropout=0)  # so nothing is left to chance
    moved = {}
    for name in ("fused", "yardstick", "eager", "module"):
        each = contender(name, shape, shape.series(CPU))
        step = each.step()
        before = each.model.embed.weight.detach().clone()
        for _ in range(5):
            step()
        moved[name] = each.model.embed.weight.detach() - before
    assert moved["eager"].abs().mean() > contenders.RATE
    for change in moved.values():
        torch.testing.assert_close(change, moved["eager"], rtol=0, atol=1e-6)


def test_contenders_take_turns_and_get_their_median(monkeypatch):
    turns, readings = [], {"a": iter([50, 1, 2, 3, 4, 99]), "b": iter([50, 9, 8, 7, 6, 0])}
    monkeypatch.setattr(
        timing, "seconds", lambda work, *_: turns.append(work) or next(readings[work])
    )
    assert timing.interleaved({"a": "a", "b": "b"}, CPU) == {"a": 3, "b": 7}
    assert turns == ["a", "b"] * 6


def test_peak_memory_has_what_is_held_and_what_passes():
    def build():
        held = torch.zeros(1000)
        return lambda: (held + held).shape

    assert timing.with_peak(build, CPU)[1] == 8000


@pytest.mark.parametrize("channels", [5, 40])
def test_kernel_flops_are_those_of_the_twins(channels, monkeypatch):
    shape = TINY.resized(channels=channels, layers=2)
    launches = counts.kernels(shape)
    monkeypatch.setattr(forward, "CPU_DEVICES", ())
    step = contender("fused", shape, shape.series(CPU)).step()
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        step()
    assert sum(each.flops for each in launches) == counter.get_total_flops()
    assert [each.kernel for each in launches].count("pool_sample") == 2


def test_a_kernel_reads_its_windows_and_not_the_series():
    def moved(shape):
        return next(each.bytes for each in counts.kernels(shape) if each.kernel == "look_back")

    config, shorter = TINY.config, replace(TINY, windows=400)
    longer = replace(TINY, batch=TINY.batch + 1, windows=800)
    # A row reads its window in fp32. It writes its statistics, and in bf16 the normalised window
    # and the cycle. A sample reads its start and its phase.
    row = 4 * config.lookback + 8 + 2 * 2 * config.lookback
    assert moved(longer) - moved(shorter) == config.channels * row + 16


def test_parts_write_rows_tables_and_a_plot(tmp_path):
    chosen = [part for part in PARTS if part not in ("startup", "reproduce")]
    options = ["--shapes", "Tiny", "--device", "cpu", "--out", str(tmp_path)]
    assert main([*chosen, "report", *options]) == 0
    rows = pd.read_csv(tmp_path / "speed.csv")
    assert set(rows["part"]) == set(chosen) and rows["value"].notna().all()
    step = rows[rows["part"] == "step"].set_index(["contender", "metric"])["value"]
    ratio = step["eager", "ms"] / step["fused", "ms"]
    assert step["fused", "speed against eager"] == pytest.approx(ratio, rel=1e-4)
    assert "% of roofline" in (tmp_path / "speed.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_part_fails_the_run_and_spares_the_others(tmp_path, monkeypatch):
    monkeypatch.setitem(PARTS, "step", PARTS["step"]._replace(measure=lambda *_: 1 / 0))
    assert main(["step", "count", "--shapes", "Tiny", "--device=cpu", f"--out={tmp_path}"]) == 1
    assert set(pd.read_csv(tmp_path / "speed.csv")["part"]) == {"count"}


def test_the_report_shows_only_the_last_run(tmp_path):
    for run, value in enumerate([111, 222]):
        results = Results(tmp_path / "speed.csv", CPU)
        results.context["run"] = run
        results.add("latency", "ECL", Result("fused", "µs", value))
    assert report(results.path)[0].read_text().endswith("| ECL | fused | 222 |\n")


@pytest.mark.parametrize(("mse", "status"), [(0.381, 0), (0.383, 1), (float("nan"), 1)])
def test_a_reproduced_score_must_be_near_the_authors(mse, status, tmp_path, monkeypatch):
    run = {"mse": mse, "mae": 0.397, "authors_mse": 0.374, "authors_mae": 0.397}
    printed = json.dumps(run | {"epochs": 9, "seconds": 1})
    monkeypatch.setattr(parts, "reproduce_command", lambda *_, **__: print(printed))
    assert main(["reproduce", "--device=cpu", f"--out={tmp_path}"]) == status


def test_a_card_that_would_run_twins_is_not_timed(monkeypatch):
    monkeypatch.setattr(timing, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(timing, "obstacles", lambda _: ["Triton is not installed"])
    with pytest.raises(CarnetError, match=r"twins.*Triton is not installed"):
        timing.prepared("a card without Triton")


def test_a_kernel_that_gives_way_is_not_timed():
    wrong = Operation(torch.neg, torch.abs, launches=lambda _: True)
    with timing.without_fallback(CPU), pytest.raises(CarnetError, match="disagrees"):
        wrong(torch.ones(8))
