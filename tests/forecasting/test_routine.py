"""Known inputs, quantiles, a changing set of series, new rows and warm starts."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from carnet import CarnetError, Forecaster
from carnet.training.checkpoint import occupying


@pytest.fixture
def future(sales):
    return sales[sales.day >= "2024-08-01"].drop(columns="units")


@pytest.fixture
def history(sales):
    return sales[sales.day < "2024-08-01"]


def test_answers_have_the_tables_own_names_and_follow_the_known_input(shops, sales, future):
    result = shops.predict(future=future, level=80, quantiles=[0.5, 0.1])
    spread = {"units-lo-80", "units-hi-80", "units-q0.1", "units-q0.5"}
    assert set(result) == {"shop", "day", "units"} | spread
    assert result["units-q0.1"].equals(result["units-lo-80"])
    both = result.merge(sales, on=["shop", "day"], suffixes=("", "_true"))
    assert len(both) == 21
    assert (both.units / both.units_true - 1).abs().mean() < 0.2


def test_the_future_may_be_the_last_rows_of_the_data(shops, history, future):
    assert_frame_equal(shops.predict(pd.concat([history, future])), shops.predict(future=future))


def test_a_missing_future_value_names_the_column_and_the_time(shops, future):
    with pytest.raises(CarnetError, match=r"'promotion'.*2024-08-03"):
        shops.predict(future=future[future.day != "2024-08-03"])


@pytest.mark.parametrize("options", [{"quantiles": 90}, {"quantiles": [0]}, {"level": 0.8}])
def test_a_level_is_a_percentage_and_a_quantile_a_share(fitted, options):
    with pytest.raises(CarnetError, match="such as"):
        fitted.predict(**options)


def test_it_forecasts_the_series_that_it_is_given_and_names_the_changes(shops, history, future):
    history, future = (
        each[each.shop > 11].replace({"shop": {13: 99}}) for each in (history, future)
    )
    with pytest.warns(UserWarning) as told:
        result = shops.predict(history, future=future)
    assert result.shop.unique().tolist() == [12, 99]
    assert 150 < result.units[result.shop == 99].mean() < 300
    report = " ".join(str(each.message) for each in told)
    assert "'99'" in report and "'11'" in report
    assert {each.filename for each in told} == {__file__}


def test_an_update_with_no_rows_changes_nothing_and_says_so(shops, sales, fitted, series, tiny):
    untimed = tiny(epochs=1).fit(array := series(100).to_numpy())
    for model, rows in [(shops, sales), (fitted, series()), (untimed, array)]:
        with pytest.warns(UserWarning, match="no rows, so the model is unchanged"):
            assert copy.copy(model).update(rows[:0]).state_ is model.state_
    with pytest.raises(CarnetError, match=r"no rows.*'units'"):
        copy.copy(shops).update(series()[:0])


def test_an_update_is_like_having_been_given_the_rows(shops, sales, future):
    corrected = sales[sales.day < "2024-08-11"].copy()
    corrected.loc[corrected.day == "2024-07-30", "units"] += 20
    model = copy.copy(shops).update(corrected[corrected.day >= "2024-07-29"])
    result = model.predict(future=future, level=80)
    assert result.day.min() == pd.Timestamp("2024-08-11")
    assert_frame_equal(result, model.predict(corrected, future=future, level=80))
    assert shops.predict(future=future).day.min() == pd.Timestamp("2024-08-01")


def test_an_update_names_new_series_and_those_that_it_leaves_behind(shops, sales):
    rows = sales[sales.day == "2024-08-01"].replace({"shop": {13: 31}})
    with pytest.warns(UserWarning) as told:
        copy.copy(shops).update(rows)
    new, behind = (str(each.message) for each in told)
    assert new == "New to the model: '31'."
    assert behind.startswith("No new rows for '13'.")


def test_a_second_fit_to_one_checkpoint_is_refused(series, tiny, tmp_path):
    with occupying(tmp_path), pytest.raises(CarnetError, match="Another fit is using"):
        tiny().fit(series(100), checkpoint=tmp_path)


def test_the_same_rows_twice_are_one_update(shops, sales, future):
    rows = sales[sales.day.between("2024-08-01", "2024-08-10")]
    once = copy.copy(shops).update(rows)
    twice = copy.copy(once).update(rows)
    assert_frame_equal(*(each.predict(future=future, level=80) for each in (once, twice)))


def test_an_update_renews_the_bands_and_keeps_only_recent_rows(fitted, series):
    noisy = series(1200, noise=0.5)
    model = copy.copy(fitted).update(noisy[600:])
    renewed, stale = model.predict(level=80), fitted.predict(noisy, level=80)
    width = [(each["a-hi-80"] - each["a-lo-80"]).mean() for each in (renewed, stale)]
    assert abs(width[0] - 1.3) < abs(width[1] - 1.3)  # 2.56 deviations of the noise
    assert len(model.state_.recent) == len(fitted.state_.recent)


def test_an_update_that_fails_changes_nothing(shops, sales, future):
    model = copy.copy(shops)
    with pytest.raises(CarnetError, match="promotion"):
        model.update(sales.drop(columns="promotion"))
    assert_frame_equal(model.predict(future=future), shops.predict(future=future))


def test_a_warm_start_inherits_the_columns_and_leaves_its_source(shops, sales, future, tmp_path):
    before = shops.predict(future=future)
    more = sales[sales.day < "2024-08-15"].replace({"shop": {11: 10}})
    shops.save(tmp_path / "model")
    results = [
        Forecaster(7, epochs=3).fit(more, start_from=source).predict(future=future.replace(11, 10))
        for source in (shops, tmp_path / "model")
    ]
    assert_frame_equal(*results)
    assert results[0].day.min() == pd.Timestamp("2024-08-15")
    assert_frame_equal(shops.predict(future=future), before)


@pytest.mark.parametrize(("horizon", "other"), [(8, {}), (7, {"holidays": "DE"})])
def test_a_warm_start_keeps_the_horizon_and_the_inputs(shops, sales, horizon, other):
    with pytest.raises(CarnetError, match=next(iter(other), "horizon")):
        Forecaster(horizon, **other).fit(sales, start_from=shops)


def test_absent_rows_must_be_explained(tiny):
    days = pd.date_range("2024-01-01", periods=300)
    sold = np.random.default_rng(0).random(300) < 0.4
    table = pd.DataFrame({"unique_id": "tea", "ds": days[sold], "y": 1 + np.arange(sold.sum()) % 3})
    with pytest.raises(CarnetError, match=r"'tea'.*absent"):
        tiny(recipe="auto").fit(table)
    with warnings.catch_warnings(action="ignore"):
        means = [
            tiny(recipe="auto", absent=absent).fit(table).predict().CARNet.mean()
            for absent in ("zero", "missing")
        ]
    np.testing.assert_allclose(means, [0.8, 2], rtol=0.5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_slow_seller_alone_is_forecast_from_the_tables_last_date():
    days = pd.date_range("2024-01-01", periods=60)
    tea = pd.DataFrame({"unique_id": "tea", "ds": days, "y": 1 + np.arange(60) % 3})
    jam = tea.iloc[[0, 3, 4, 15, 29, 44, 48]].assign(unique_id="jam")
    f = Forecaster(3, absent="zero", epochs=1).fit(pd.concat([tea, jam]))
    assert f.predict(jam).ds.min() == f.predict().ds.min()
    assert f.predict(jam[:-1]).ds.min() == days[45]


def test_inputs_that_only_days_with_a_sale_have_do_not_give_the_sales_away():
    random, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=107)
    table = pd.MultiIndex.from_product([range(16), days], names=["unique_id", "ds"])
    table = table.to_frame(index=False).assign(
        y=5 * (random.random(len(table)) < 0.2),
        promo=random.random(len(table)) < 0.3,
        warmth=np.tile(random.normal(size=len(days)), 16),
        price=np.repeat(np.arange(16), len(days)),
    )
    sold = table[(table.ds < days[100]) & (table.y > 0)]
    f = Forecaster(7, known=["promo", "warmth", "price"], absent="zero", epochs=1)
    with pytest.warns(UserWarning) as notes:
        f.fit(sold)
    assert any("Did not learn from 'promo':" in str(note.message) for note in notes)
    assert "known in advance: 'warmth', 'price'" in f.summary()


def test_python_warns_when_the_baseline_wins(series, tiny):
    with pytest.warns(UserWarning, match="The baseline, .* did better"):
        tiny(epochs=1).fit(series(noise=0.001))


def test_the_summary_is_in_plain_words(shops):
    for words in ("week", "known in advance: 'promotion'", "% less error than the baseline"):
        assert words in shops.summary()
