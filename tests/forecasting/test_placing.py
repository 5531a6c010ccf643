"""Data with no timestamps."""

import numpy as np
import pytest

from carnet import CarnetError


@pytest.fixture(scope="module")
def rows(series):
    return series(1500).reset_index(drop=True)


@pytest.fixture(scope="module")
def model(rows, tiny):
    return tiny().fit(rows[:600])


@pytest.mark.parametrize(("first", "end"), [(0, 600), (0, 1500), (401, 613), (597, 650)])
def test_an_overlap_with_the_end_of_the_fitted_data_places_new_rows(model, rows, first, end):
    new = rows[first:end].reset_index(drop=True)
    result = model.predict(new)
    assert result.index[0] == end
    assert result.equals(model.predict(new, start=first))
    assert result.equals(model.predict(rows[:end], start=0))


def test_start_sets_the_phase(model, rows):
    new = rows[700:800].to_numpy()
    np.testing.assert_array_equal(model.predict(new, start=724), model.predict(new, start=700))
    assert np.abs(model.predict(new, start=705) - model.predict(new, start=700)).max() > 1e-3


@pytest.mark.parametrize("first", [100, 600, 700])
def test_without_an_overlap_it_asks_for_start(model, rows, first):
    with pytest.raises(CarnetError, match="Give start"):
        model.predict(rows[first : first + 100].to_numpy())


def test_shared_zeros_are_no_evidence_of_an_overlap(rows, tiny):
    values = rows.to_numpy(copy=True)
    values[[599, 700]] = 0
    with pytest.raises(CarnetError, match="Give start"):
        tiny(epochs=1).fit(values[:600]).predict(values[700:800])


def test_data_that_repeats_exactly_is_placed_when_its_phase_is_certain(rows, tiny):
    values = np.tile(rows[:24], (20, 1))
    model = tiny(epochs=1).fit(values)
    np.testing.assert_array_equal(model.predict(values[7:]), model.predict())


def test_stamps_and_positions_do_not_mix(model, fitted, series):
    with pytest.raises(CarnetError, match="no timestamps"):
        model.predict(series())
    with pytest.raises(CarnetError, match="start is for data with no timestamps"):
        fitted.predict(series(), start=0)
