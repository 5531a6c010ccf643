import os
from concurrent.futures import Future
from unittest.mock import patch

import pandas as pd
import pytest

pytest.importorskip("triton")

from bench.speed import tiles
from bench.speed.ahead import in_parallel
from bench.speed.shapes import SHAPES
from carnet.kernels.tiles import TABLE

ENTRY = TABLE["product"][0]
FAST, BARRED, *_ = tiles.neighbours(ENTRY)


def finished(result):
    (future := Future()).set_result(result)
    return future


@pytest.mark.parametrize(("share", "winner"), [(0.5, FAST), (0.995, ENTRY)])
def test_the_fastest_fit_neighbour_unseats_an_entry_if_it_beats_noise(
    share, winner, monkeypatch, tmp_path, capsys
):
    before, took = dict(TABLE), []
    times = {ENTRY: 4, FAST: 4 * share, BARRED: 1}
    monkeypatch.setattr(
        tiles.Fused, "step", lambda _: lambda: took.append(times.get(TABLE["product"][0], 6))
    )
    monkeypatch.setattr(
        tiles, "interleaved", lambda works, _: {k: work() or took[-1] for k, work in works.items()}
    )
    monkeypatch.setattr(
        tiles, "in_parallel", lambda _, jobs: [finished("spills" * (BARRED in j)) for j in jobs]
    )
    tiles.main(["product", "--shapes", "Tiny", "--device", "cpu", "--out", str(tmp_path)])

    shares = pd.read_csv(tmp_path / "speed.csv").set_index("contender")["value"]
    assert shares[f"Tile{tuple(FAST)}"] == share and shares.max() == 1.5
    assert f"Tile{tuple(BARRED)}" not in shares
    row = capsys.readouterr().out.splitlines()[-1]
    assert eval(f"{{{row}}}", {"Tile": tiles.Tile}) == {"product": (winner, *TABLE["product"][1:])}
    assert before == TABLE


def test_a_tile_too_large_for_small_cards_or_never_used_is_left_out():
    deep, shapes = ENTRY._replace(num_stages=40), [SHAPES["ETTh1"]]
    jobs = [("product", index, deep, shapes, 90) for index in (0, 2)]
    with patch.dict(os.environ):
        os.environ.pop("TRITON_INTERPRET", None)
        large, unused = (future.result() for future in in_parallel(tiles.objection, jobs))
    assert "shared memory" in large and unused == "it changes no kernel"
