import numpy as np
import pandas as pd
import pytest
import torch

from carnet import CarnetError

pytest.importorskip("neuralforecast")

from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss, MQLoss
from neuralforecast.models import SOFTS
from neuralforecast.utils import PredictionIntervals

from carnet.integrations.neuralforecast import CARNet, add_phase

SHARED = {"h": 6, "input_size": 12, "n_series": 2, "d_core": 16, "d_ff": 16, "accelerator": "cpu"}
SHARED |= {"devices": 1, "logger": False, "enable_progress_bar": False}
SHARED |= {"enable_model_summary": False, "max_steps": 2, "val_check_steps": 2}

pytestmark = pytest.mark.filterwarnings("ignore")


def model(**options):
    return CARNet(**{**SHARED, "cycle": 24, "d_model": 16, **options})


def fitted(df, *models, **options):
    nf = NeuralForecast(list(models), freq="h", **options)
    nf.fit(df)
    return nf


@pytest.fixture
def long(load):
    return load.reset_index(names="ds").melt("ds", var_name="unique_id", value_name="y")


@pytest.fixture
def df(long):
    return add_phase(long, 24)


def test_the_phase_follows_the_wall_clock_wherever_the_frame_starts():
    times = pd.date_range("2024-03-29", periods=120, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"ds": times}).sample(frac=1, random_state=0)
    for part in (frame, frame[frame["ds"] > times[60]]):
        assert add_phase(part, 24)["phase_24"].tolist() == part["ds"].dt.hour.tolist()
    assert list(frame) == ["ds"]


def test_the_phase_of_whole_numbers_and_of_polars_frames(long, df):
    counted = add_phase(pd.DataFrame({"t": [2019, 2020, 2021]}), 4, time_col="t")
    assert counted["phase_4"].tolist() == [3, 0, 1]
    pl = pytest.importorskip("polars")
    assert add_phase(pl.from_pandas(long), 24).equals(pl.from_pandas(df))


@pytest.mark.parametrize("frame", [{"t": [1, 2]}, {"ds": ["a", "b"]}, {"ds": [1, None, 3]}])
def test_add_phase_needs_times(frame):
    with pytest.raises(CarnetError, match="needs a column 'ds'"):
        add_phase(pd.DataFrame(frame), 24)


def test_works_beside_softs(df, tmp_path):
    nf = NeuralForecast([model(), SOFTS(**SHARED, hidden_size=16)], freq="h")
    windows = nf.cross_validation(df, n_windows=2, step_size=6, val_size=12)
    assert len(windows) == 2 * 2 * 6
    assert (windows[["CARNet", "SOFTS"]].sub(windows["y"], axis=0).abs() < 5).all(axis=None)
    assert nf.models[0].network.backend == "fused"

    nf.save(str(tmp_path / "saved"))
    loaded = NeuralForecast.load(str(tmp_path / "saved"))
    pd.testing.assert_frame_equal(loaded.predict(), nf.predict(), check_like=True)


def test_the_network_gets_the_phase_of_the_first_forecast_step(load, df):
    nf = fitted(df.drop(range(400, 700)), model())  # the second series starts late
    network = nf.models[0].network.eval()
    torch.nn.init.normal_(network.cycle)
    forecast = nf.predict(df).pivot(index="ds", columns="unique_id", values="CARNet")
    x = torch.tensor(load.to_numpy()[None, -12:])
    hour = torch.tensor([forecast.index[0].hour])
    np.testing.assert_allclose(forecast, network(x, hour)[0].detach(), rtol=1e-6)
    assert not np.allclose(forecast, network(x, hour - 1)[0].detach(), rtol=1e-4)


def test_the_padding_of_a_late_series_is_no_phase():
    wrapped, phases = model(), []
    wrapped.network.register_forward_pre_hook(lambda _, inputs: phases.append(inputs[1]))
    column = torch.stack([torch.zeros(12), torch.arange(12.0)], 1)
    wrapped({"insample_y": torch.zeros(1, 12, 2), "hist_exog": column[None, None]})
    assert phases[0].tolist() == [12]


@pytest.mark.parametrize("scaler_type", ["robust", "revin"])
def test_the_models_scaler_leaves_the_phase_alone(df, scaler_type):
    nf, phases = fitted(df, model(scaler_type=scaler_type)), []
    nf.models[0].network.register_forward_pre_hook(lambda _, inputs: phases.append(inputs[1]))
    forecast = nf.predict()
    assert phases[0].tolist() == [forecast["ds"][0].hour]
    assert forecast["CARNet"].notna().all()


@pytest.mark.parametrize("scaler", ["standard", "robust", "robust-iqr", "minmax", "boxcox"])
def test_a_phase_that_a_scaler_changed_is_refused(df, scaler):
    with pytest.raises(CarnetError, match="a scaler or an edit has changed it"):
        fitted(df, model(), local_scaler_type=scaler)


def test_data_that_would_shift_the_cycle_is_refused(long, df):
    nf = fitted(df, model())
    with pytest.raises(CarnetError, match=r"add_phase\(df, 24\)"):
        nf.predict(add_phase(long, 168))
    for spoiled in (df[:-1], df[:-24], df.drop(columns="carnet_step")[:-1]):
        with pytest.raises(CarnetError, match="do not share their timestamps"):
            nf.predict(spoiled)
    with pytest.raises(CarnetError, match="do not share their timestamps"):
        fitted(add_phase(long[:-48], 24), model())


def test_quantiles_belong_to_their_own_series(df):
    forecast = fitted(df, model(loss=MQLoss(level=[80]))).predict().set_index("unique_id")
    quantiles = forecast[["CARNet-lo-80", "CARNet-median", "CARNet-hi-80"]]
    np.testing.assert_allclose(quantiles.loc["north"], 10, atol=5)
    np.testing.assert_allclose(quantiles.loc["south"], 50, atol=5)


def test_conformal_intervals(df):
    nf = NeuralForecast([model()], freq="h")
    nf.fit(df, prediction_intervals=PredictionIntervals(n_windows=2))
    forecast = nf.predict(level=[80])
    assert (forecast["CARNet-lo-80"] < forecast["CARNet-hi-80"]).all()


def test_what_the_network_cannot_use_is_refused():
    with pytest.raises(CarnetError, match="no exogenous column"):
        model(hist_exog_list=["price"])
    with pytest.raises(CarnetError, match="use MQLoss"):
        model(loss=DistributionLoss("Normal"))
