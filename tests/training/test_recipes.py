from dataclasses import replace

import pytest
import torch

from carnet.training import recipes
from carnet.training.plan import Plan
from carnet.training.scoring import score

PLAN = Plan(epochs=2, batch_size=32, learning_rate=1e-2, precision="fp32")


def fit_with_errors(monkeypatch, config, splits, errors, **options):
    """The names kept when validation gives `errors` by name, and 1 to the others."""
    monkeypatch.setattr(recipes._Trials, "error", lambda self, t: errors.get(self.name(t), 1))
    fitted = recipes.fit(config, *splits, replace(PLAN, epochs=1), recipe="auto", **options)
    assert fitted.validation == score(fitted.members, splits[1])
    return [candidate.name for candidate in fitted.candidates if candidate.kept]


@pytest.mark.parametrize(
    ("errors", "kept"),
    [
        ({"l1-ema-12": 1.04, "mse-12-raw": 0.995}, ["mse-12", "l1-ema-12", "frequency-ema-12"]),
        ({"l1-ema-12": 1.3, "frequency-ema-12": 1.06}, ["mse-12"]),
        ({"mse-12-raw": 0.9, "l1-ema-12-raw": 0.91}, ["mse-12-raw", "l1-ema-12-raw"]),
        ({"mse-24": 0.9, "mse-12-raw": 0.95, "mse-24-raw": 0.8}, ["mse-24-raw"]),
    ],
)
def test_auto_drops_only_what_validation_clearly_rejects(config, splits, errors, kept, monkeypatch):
    assert fit_with_errors(monkeypatch, config, splits, errors, lookbacks=[24]) == kept


def test_instance_norm_stays_where_levels_drift(config, splits, monkeypatch):
    errors = {"mse-12-raw": 0.5}
    splits[0].values[100:] += 2
    assert "mse-12" in fit_with_errors(monkeypatch, config, splits, errors)


def test_rows_after_validation_change_nothing(config, splits):
    splits = splits[0], splits[1].at(splits[1].origins[:20])
    before = recipes.fit(config, *splits, PLAN, recipe="auto")
    splits[0].values[175:] = 100
    after = recipes.fit(config, *splits, PLAN, recipe="auto")
    weights = ([m.state_dict() for m in fitted.members] for fitted in (before, after))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
