import numpy as np
import pandas as pd
import pytest

from carnet import CarnetError, Forecaster
from carnet.data import to_panel
from carnet.forecasting.fitting import prepare

pytestmark = pytest.mark.filterwarnings("ignore:The baseline")


def noise(rows, channels=1):
    return np.random.default_rng(0).normal(size=(rows, channels))


def layout(freq, rows, horizon=6, **settings):
    data = pd.DataFrame(noise(rows), pd.date_range("2001-01-01", periods=rows, freq=freq))
    return prepare(Forecaster(horizon, **settings), to_panel(data)).layout


@pytest.mark.parametrize("recipe", ["auto", "paper"])
@pytest.mark.parametrize(("rows", "horizon"), [(4, 1), (6, 1), (6, 2), (10, 3), (20, 5)])
def test_a_handful_of_points_is_enough(rows, horizon, recipe):
    result = Forecaster(horizon, epochs=1, recipe=recipe).fit(noise(rows)).predict()
    assert result.shape == (horizon, 1)
    assert np.isfinite(result).all()


def test_fewer_rows_than_the_horizon_are_refused():
    with pytest.raises(CarnetError, match="20 rows to fit on, but a horizon of 24 needs"):
        Forecaster(24).fit(noise(20))


def test_a_random_walk_has_no_cycle_and_still_forecasts():
    walk = noise(400, 2).cumsum(0)
    model = Forecaster(6, epochs=1).fit(walk)
    assert model.cycle_ == 1
    assert np.abs(model.predict() - walk[-1]).max() < 2


@pytest.mark.parametrize(
    ("freq", "rows", "near", "distant"),
    [
        ("min", 12_000, [], [1440, 10080]),
        ("10min", 3000, [144], [1008]),
        ("h", 100, [24], []),
        ("h", 10_000, [24, 168], [8736]),
        ("D", 800, [7], [364]),
        ("B", 800, [5], [260]),
        ("W", 110, [52], []),
        ("MS", 24, [12], []),
        ("MS", 20, [], []),  # but for one that has not come twice
        ("QS", 20, [4], []),
        ("YS", 20, [], []),
    ],
)
def test_the_calendars_seasons_need_no_proof(freq, rows, near, distant):
    found = layout(freq, rows)
    assert [each.steps for each in found.near] == near
    assert [each.steps for each in found.distant] == distant
    assert found.lookback <= rows


def test_a_given_cycle_or_look_back_limits_the_seasons():
    assert not layout("h", 1000, cycle=1).seasons
    assert [each.steps for each in layout("h", 1000, cycle=24).seasons] == [24]
    assert [each.steps for each in layout("h", 1000, cycle=168).seasons] == [24, 168]
    assert [each.steps for each in layout("h", 1000, lookback=24).seasons] == [24]
    assert layout("h", 1000, lookback=100).lookback == 100


def test_a_cycle_of_the_datas_own_is_a_season():
    wave = np.tile(noise(11), (30, 1)) + 0.1 * noise(330)
    assert [each.steps for each in prepare(Forecaster(6), to_panel(wave)).layout.seasons] == [11]


def test_the_members_do_not_grow_with_the_number_of_series():
    jobs = (prepare(Forecaster(6, cycle=1), to_panel(noise(60, count))) for count in (40, 4000))
    few, many = (sum(each.numel() for each in job.pipeline.parameters()) for job in jobs)
    assert few == many


@pytest.mark.parametrize(("rows", "cycle", "lookback"), [(2000, 168, 96), (2000, 756, 216)])
def test_the_papers_look_back_holds_two_days(rows, cycle, lookback):
    job = prepare(Forecaster(24, cycle=cycle, recipe="paper"), to_panel(noise(rows)))
    assert job.layout.lookback == lookback


def test_the_papers_cycle_and_scaler_see_only_the_training_rows(series):
    data = series().to_numpy(copy=True)
    data[:200] = noise(200, 3)
    job = prepare(Forecaster(6, recipe="paper"), to_panel(data), val_size=400)
    assert job.layout.cycle == 1
    np.testing.assert_allclose(job.roster.scaler.mean, data[:200].mean(0))
    np.testing.assert_allclose(job.roster.scaler.deviation, data[:200].std(0))


@pytest.mark.parametrize("sizes", [{"d_model": 12}, {"heads": 3}, {"d_core": 20}, {"layers": 2}])
def test_one_size_can_be_set_alone(sizes):
    network = prepare(Forecaster(6, **sizes), to_panel(noise(100))).pipeline.members[1].trunk
    assert sizes.items() <= vars(network.config).items()


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_a_job_too_large_is_refused_with_its_cause(series, recipe):
    with pytest.raises(CarnetError, match="shorter cycle"):
        Forecaster(6, cycle=10**12, recipe=recipe).fit(series())
    with pytest.raises(CarnetError, match=r"GB .* smaller model"):
        Forecaster(6, d_model=4096, layers=10**5, recipe=recipe).fit(series())
