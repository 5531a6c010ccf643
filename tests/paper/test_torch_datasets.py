import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from carnet import CARNet, CARNetConfig, CarnetError
from carnet.paper import standard_splits
from carnet.training.scoring import score


def table(rows=200):
    steps = np.arange(rows, dtype=float)
    times = pd.date_range("2024-01-01", periods=rows, freq="h", name="time")
    return pd.DataFrame({"count": steps, "wave": np.sin(steps)}, times)


def test_a_loop_over_a_dataloader_gets_the_protocols_score(generate):
    generate("Weather", 300)
    *_, test = standard_splits("weather", lookback=24, horizon=12)
    config = CARNetConfig(test.channels, 24, 12, cycle=7, d_model=8, d_core=8, d_ff=8)
    model = CARNet(config, "reference").eval().requires_grad_(False)
    model.cycle.normal_()
    errors = torch.cat([model(x, phase) - y for x, phase, y in DataLoader(test, 16)])
    assert errors.shape == (60 - 11, 12, 21)
    assert errors.square().mean().item() == pytest.approx(score([model], test.windows).mse, 1e-5)


def test_a_file_is_split_70_10_20_and_standardised_by_its_training_rows():
    table().to_csv("ETTh1.csv")
    splits = standard_splits("ETTh1.csv", 10, 5)
    phases = [[int(phase) for _, phase, _ in split] for split in splits]
    assert phases == [list(range(10, 136)), list(range(140, 156)), list(range(160, 196))]
    test = splits[2]
    assert test.mean[0] == 69.5
    x, _, y = test[-1]
    rows = (torch.cat([x, y]) * test.deviation + test.mean)[:, 0]
    assert rows.tolist() == pytest.approx(range(185, 200), abs=1e-4)


def test_changing_an_item_changes_no_other():
    table().to_csv("load.csv")
    training, *_ = standard_splits("load.csv", 10, 5)
    for part in training[0]:
        part.zero_()
    assert all(part.any() for part in training[0])


def test_an_empty_cell_is_filled_from_the_past_and_never_a_target():
    frame = table()
    frame.iloc[[0, 170], 0] = np.nan
    frame.to_csv("load.csv")
    training, _, test = standard_splits("load.csv", 10, 5)
    assert training[0][0][0, 0] == 0
    assert test[10][2].isnan().nonzero().tolist() == [[0, 0]]
    x = test[11][0]
    assert x[-1, 0] == x[-2, 0]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["absent.csv"], "Choose from ETTh1.*a file that exists"),
        (["late.csv", 10, 5], "no value of wave in its first 140 rows"),
        (["load.csv", 10, 21], "20 validation rows"),
        (["load.csv", 0], "lookback must be"),
    ],
)
def test_mistakes_get_a_sentence(arguments, fault):
    frame = table()
    frame.to_csv("load.csv")
    frame.iloc[:150, 1] = np.nan
    frame.to_csv("late.csv")
    with pytest.raises(CarnetError, match=fault):
        standard_splits(*arguments)


def test_a_long_file_gives_the_wide_files_windows_unless_its_series_share_no_dates():
    table().to_csv("wide.csv")
    long = table().reset_index().melt("time", var_name="unique_id")
    long.to_csv("long.csv", index=False)
    tests = [standard_splits(name, 10, 5)[2] for name in ("wide.csv", "long.csv")]
    torch.testing.assert_close(tests[0][3], tests[1][3])
    long.loc[long["unique_id"] == "wave", "time"] += pd.Timedelta(days=900)
    long.to_csv("long.csv", index=False)
    with pytest.raises(CarnetError, match="share their dates"):
        standard_splits("long.csv", 10, 5)
