import numpy as np

from carnet.forecasting.plots import draw, plot
from carnet.forecasting.predicting import Engine


def test_a_figure_shows_history_forecast_band_and_cycle(fitted, series):
    forecast = Engine(fitted.state_).predict(levels=[80])
    left, right = draw(forecast, fitted.state_.model).axes[2:4]
    history, future = (line.get_ydata() for line in left.lines)
    assert left.get_title() == "b"
    np.testing.assert_array_equal(history, series()["b"].iloc[-24:])
    np.testing.assert_array_equal(future, fitted.predict()["b"])
    assert left.get_legend_handles_labels()[1] == ["history", "forecast", "80% interval"]
    assert len(right.lines[0].get_ydata()) == 24


def test_a_name_is_drawn_as_text(series, tiny, tmp_path):
    state = tiny(epochs=1, cycle=1).fit(series(100, names=[r"$\notlatex{$"])).state_
    plot(tmp_path / "plot.svg", Engine(state).predict(), state.model)
    assert r"$\notlatex{$" in (tmp_path / "plot.svg").read_text()
