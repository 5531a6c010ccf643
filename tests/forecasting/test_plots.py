import io

import matplotlib
import numpy as np
import pandas as pd
import pytest

from carnet import CarnetError

pytestmark = pytest.mark.filterwarnings("error:.*(Glyph|layout)")


def titles(figure):
    return [title for axes in figure.axes if (title := axes.get_title("left"))]


def test_a_figure_shows_history_forecast_and_band(fitted, series):
    settings = dict.copy(matplotlib.rcParams)
    figure = fitted.plot(series="b")
    history, future = (line.get_ydata() for line in figure.axes[0].lines)
    assert titles(figure) == ["b"]
    np.testing.assert_array_equal(history, series()["b"].iloc[-len(history) :])
    np.testing.assert_array_equal(future, fitted.predict()["b"])
    assert [t.get_text() for t in figure.legends[0].texts] == ["history", "forecast", "80% band"]
    assert dict.copy(matplotlib.rcParams) == settings


def test_the_largest_series_are_drawn_and_the_rest_counted(series, tiny):
    data = series(100, names="abcdefgh")
    figure = tiny(epochs=1).fit(data.assign(total=data.sum(axis=1))).plot()
    assert titles(figure)[0] == "total"
    assert figure.get_supxlabel() == "The 6 largest of 9 series; 3 left out."


def test_known_inputs_are_drawn_beneath_their_series(shops, sales):
    future = sales[sales.day >= "2024-08-01"].drop(columns="units")
    figure = shops.plot(future=future, series=[13, 11])
    assert titles(figure) == ["13", "11"]
    assert [label.get_text() for label in figure.axes[3].get_yticklabels()] == ["promotion"]
    drawn = figure.axes[3].lines[0].get_ydata()[-7:] > 0
    assert drawn.tolist() == future.promotion[future.shop == 11].head(7).tolist()


def test_an_unknown_series_is_named(fitted):
    with pytest.raises(CarnetError, match="no series 'z'"):
        fitted.plot(series=["a", "z"])


def test_no_name_spoils_a_figure(series, tiny):
    names = [r"$\notlatex{$", "温度\U0010fffd", "start" + "long\n" * 500 + "end"]
    figure = tiny(epochs=1, cycle=1).fit(series(100, names=names)).plot(series=names)
    figure.savefig(io.BytesIO(), format="png")
    assert titles(figure)[0] == names[0]
    assert titles(figure)[2].startswith("start") and titles(figure)[2].endswith("end")
    assert min(axes.get_position().width for axes in figure.axes) > 0.85


def test_a_backtests_figure_has_its_windows_and_the_error_by_step(series, tiny):
    result = tiny().backtest(series(), n_windows=4, step_size=3)
    first, by_step = result.plot("c").axes
    np.testing.assert_array_equal(first.lines[1].get_ydata(), result.forecasts["c"][-6:])
    assert len(first.lines) == 3  # the truth, and the two windows that do not overlap
    np.testing.assert_array_equal(by_step.lines[0].get_ydata(), result.metrics_by_step.mae)


def test_days_are_marked_evenly_across_the_end_of_a_month(tiny):
    days = pd.date_range(end="2024-07-10", periods=30)
    rows = pd.DataFrame({"a": np.arange(30.0) % 7}, days)
    ticks = tiny(5, recipe="auto", epochs=1).fit(rows).plot().axes[0].get_xticks()
    assert len(set(np.diff(ticks))) == 1
