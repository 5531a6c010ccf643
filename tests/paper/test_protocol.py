import numpy as np
import pytest
import torch

from carnet import CarnetError
from carnet.paper.datasets import DATASETS
from carnet.paper.protocol import load
from carnet.paper.settings import published
from carnet.paper.sweep import authors_runs

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "rows", "validation", "test"),
    [
        ("ETTh2", 17420, range(8640, 11520), range(11520, 14400)),
        ("ETTm1", 69680, range(34560, 46080), range(46080, 57600)),
        ("Weather", 52696, range(36887, 42157), range(42157, 52696)),
        ("ECL", 26304, range(18412, 21044), range(21044, 26304)),
        ("Traffic", 17544, range(12280, 14036), range(14036, 17544)),
        ("Solar", 52560, range(36792, 42048), range(42048, 52560)),
        ("PEMS03", 26208, range(15724, 20965), range(20967, 26208)),
        ("PEMS04", 16992, range(10195, 13593), range(13594, 16992)),
        ("PEMS07", 28224, range(16934, 22578), range(22580, 28224)),
        ("PEMS08", 17856, range(10713, 14284), range(14285, 17856)),
    ],
)
def test_splits_at_full_length(name, rows, validation, test):
    assert DATASETS[name].split(rows) == (range(validation.start), validation, test)


@pytest.mark.parametrize(
    ("name", "suffix", "training_rows"),
    [("ECL", "", 352), ("Traffic", "", 352), ("Solar", "", 352), ("Solar", ".gz", 352)]
    + [(name, "", 301) for name in ("PEMS03", "PEMS04", "PEMS07", "PEMS08")],
)
def test_each_format_is_standardised_by_its_training_rows(generate, name, suffix, training_rows):
    values = generate(name, 503, suffix)
    known = values[:training_rows]
    expected = (values - known.mean(0)) / known.std(0)
    np.testing.assert_allclose(load(DATASETS[name]).values, expected, atol=1e-6)


def test_windows_fill_their_splits_and_fitting_holds_no_test_row(generate):
    generate("PEMS08", 503)
    training, validation, test = load(DATASETS["PEMS08"]).splits(96, 12, CPU)
    assert training.origins.tolist() == list(range(96, 301 - 11))
    assert validation.origins.tolist() == list(range(301, 401 - 11))
    assert test.origins.tolist() == list(range(403, 503 - 11))
    assert torch.equal(test.phase[test.origins], test.origins)
    assert len(training.values) == len(validation.truth) == 401


def test_a_constant_channel_is_only_centred(data_folder):
    np.savez(data_folder / "PEMS08.npz", data=np.full((50, 170, 3), 0.1))
    assert np.abs(load(DATASETS["PEMS08"]).values).max() < 1e-6


def test_too_long_a_lookback_is_refused(generate):
    generate("PEMS08", 503)
    with pytest.raises(CarnetError, match="look-back of 290"):
        load(DATASETS["PEMS08"]).splits(290, 12, CPU)


@pytest.mark.parametrize(
    ("file", "content", "fault"),
    [
        ("ETTh1.csv", "", "Cannot read"),
        ("ETTh1.csv.gz", "not packed", "Cannot read"),
        ("PEMS08.npz", "not an archive", "Cannot read"),
        ("ETTh1.csv", "date,a\n1,word\n", "Cannot read"),
        ("ETTh1.csv", "date,a\n1,2\n", "1 channels, not 7"),
        ("ETTh1.csv", "1,2,3,4,5,6,7,8\n" * 101, "only 100 rows"),
        ("ETTh1.csv", "1,2,3,4,5,6,7,\n" * 14401, "empty or infinite"),
    ],
    ids=["empty", "gzip", "npz", "text", "channels", "rows", "holes"],
)
def test_a_damaged_file_is_named(data_folder, file, content, fault):
    (data_folder / file).write_text(content)
    with pytest.raises(CarnetError, match=fault) as error:
        load(DATASETS[file.split(".")[0]])
    assert file in str(error.value)


def test_another_file_under_a_benchmarks_name_is_pointed_out(generate, caplog):
    generate("Weather", 100)
    load(DATASETS["Weather"])
    assert "not the published file" in caplog.text


@pytest.mark.parametrize(("name", "windows"), [("ETTh1", 2785), ("Weather", 10444)])
def test_the_real_files_match_their_checksums(real_data, name, windows):
    data = load(DATASETS[name])
    assert data.sha256 == DATASETS[name].sha256
    assert len(data.splits(96, 96, CPU).test.origins) == windows


def test_all_48_settings_are_valid_and_all_but_two_have_a_score():
    planned = authors_runs("all", None)
    assert len(planned) == 48
    assert all(
        settings.config().channels == DATASETS[settings.dataset].channels for settings in planned
    )
    unscored = [(j.dataset, j.horizon) for j in planned if not published(j.dataset, j.horizon)]
    assert unscored == [("Traffic", 336), ("Traffic", 720)]
