import numpy as np
import pytest
from numpy.testing import assert_array_equal

from carnet.data import find_markers, forward_fill, mask_markers, to_panel

nan = np.nan


@pytest.mark.parametrize(
    ("low", "high", "marker", "missing"),
    [
        (-10, 40, -200, True),
        (0, 5000, -200, True),
        (-500, 500, -200, False),
        (-190, 300, -200, False),
        (-500, 500, -9999, True),
        (-1020, -1000, -999, False),
    ],
)
def test_a_marker_is_missing_only_far_from_the_other_values(low, high, marker, missing):
    values = np.r_[np.linspace(low, high, 50), [marker] * 90][:, None]
    panel = to_panel(values)
    masked = mask_markers(panel, find_markers(panel))
    assert np.isnan(masked.dense()).sum() == 90 * missing
    assert len(masked.notes) == missing
    assert not np.isnan(panel.dense()).any()


def test_markers_decided_on_clean_rows_apply_to_later_ones():
    markers = find_markers(to_panel(np.array([[1.0, -900], [2, 900]])))
    masked = mask_markers(to_panel(np.array([[-200.0, -200]])), markers).dense()
    assert_array_equal(masked, [[nan, -200]])


def test_filling_uses_only_the_past():
    values = np.array([[nan, 1], [2, nan], [nan, nan], [3, 4]])
    assert_array_equal(forward_fill(values), [[nan, 1], [2, 1], [2, 1], [3, 4]])
    assert np.isnan(values).sum() == 4


@pytest.mark.parametrize("wild", [-99999, -400, 1e9])
def test_one_wild_value_does_not_change_the_markers(wild):
    values = np.r_[np.linspace(-30, 30, 100), -9999, wild][:, None]
    assert find_markers(to_panel(values)).all()
