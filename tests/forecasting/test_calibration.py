from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest
import torch

from carnet.forecasting.members.quantiles import KNOTS, interpolation, mean_weights
from carnet.forecasting.scoring.calibration import Calibration, error_widths, stretched

NORMAL = np.array([NormalDist().inv_cdf(each) for each in KNOTS])


def renewed(deviations, windows, calibration=None, floor=-np.inf):
    """After standard normal forecasts of values with these deviations."""
    shape = 4, windows, len(deviations)
    truth = torch.tensor(np.random.default_rng(0).normal(0, deviations, shape).clip(floor)).float()
    quantiles = torch.tensor(NORMAL).float().view(-1, 1, 1, 1).expand(-1, *shape)
    calibration = calibration or Calibration.empty(len(KNOTS), len(deviations), memory=200)
    floors = torch.full(shape[1:], floor)
    return calibration.renewed(torch.tensor(KNOTS), quantiles, floors, truth, worth=1)


@pytest.mark.parametrize("floor", [-np.inf, 0.0])
@pytest.mark.parametrize("deviation", [0.5, 1, 3])
def test_the_stretch_is_what_the_errors_call_for(deviation, floor):
    assert renewed([deviation] * 4, 500, floor=floor).stretch == pytest.approx(deviation, rel=0.12)


def test_a_series_with_few_errors_shares_the_stretch_and_with_many_has_its_own():
    deviations = [1.0] * 30 + [3.0]
    few, many = (renewed(deviations, windows).stretch[3] for windows in (2, 1000))
    assert few[-1] < 1.3 * np.median(few)
    assert (many[0], many[-1]) == pytest.approx((1, 3), rel=0.12)


def test_a_new_series_gets_the_stretch_of_all():
    stretch = renewed([2.0, 2.0], 500).take(np.array([0, -1])).stretch
    assert stretch[:, 1] == pytest.approx(2, rel=0.12)


def test_old_errors_fade():
    later = renewed([1.0], 1000, renewed([4.0], 1000))
    assert later.stretch[3] == pytest.approx(1, rel=0.15)


def test_no_errors_stretch_nothing():
    assert (Calibration.empty(len(KNOTS), 3, 10).stretch == 1).all()


def test_the_prior_stretch_holds_until_errors_overrule_it():
    start = replace(Calibration.empty(len(KNOTS), 1, memory=200), prior=np.log(2))
    assert start.stretch == pytest.approx(2)
    assert renewed([1.0], 500, start).stretch == pytest.approx(1, rel=0.12)


def test_stretched_quantiles_keep_their_median_and_never_cross():
    stretch = torch.tensor([0.2, 0.3, 1, 4, 1, 0.5, 6])[:, None]
    found = stretched(torch.tensor(NORMAL)[:, None] + 5, stretch)[:, 0]
    assert found[7] == 5
    assert found[3] == pytest.approx(5 + 4 * NORMAL[3])
    assert (found.diff() >= 0).all()


def test_the_knots_give_other_quantiles_and_the_mean():
    wanted = [0.001, 0.01, 0.25, 0.5, 0.93]
    exact = [NormalDist().inv_cdf(each) for each in wanted]
    assert interpolation(KNOTS, wanted) @ NORMAL == pytest.approx(exact, abs=0.12)
    assert mean_weights() @ -np.log1p(-np.array(KNOTS)) == pytest.approx(1, rel=0.02)


def test_widths_from_errors_hold_their_share_at_each_step_and_series():
    sizes = np.array([1, 5])[:, None, None] * np.array([1, 0.1, 3])
    errors = np.random.default_rng(0).normal(0, sizes, (2, 2000, 3))
    held = (np.abs(errors) <= error_widths(errors, (0.8,))[0][:, None]).mean(1)
    assert held == pytest.approx(0.8, abs=0.04)
