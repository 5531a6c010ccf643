"""Both backends against outputs and gradients of the authors' model, computed in float64."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import carnet
from carnet.kernels import pool
from carnet.model.authors import authors_key
from carnet.model.draws import GivenDraws

__all__ = ["TestGolden"]

FULL = ["basic", "more_channels_than_core", "odd_sizes"]
EXACT = {"rtol": 1e-10, "atol": 1e-12}


@pytest.mark.parametrize("backend", ["reference", "fused"])
class TestGolden:
    @pytest.fixture
    def golden(self, name, backend, tmp_path):
        path = Path(__file__).parents[1] / "golden" / f"{name}.safetensors"
        tensors = load_file(path)
        with safe_open(path, "pt") as file:
            sizes = json.loads(file.metadata()["config"])
        weights = {k.removeprefix("weights."): v for k, v in tensors.items() if "weights." in k}
        torch.save(weights, tmp_path / "checkpoint.pth")
        model = carnet.load_authors_checkpoint(
            tmp_path / "checkpoint.pth",
            instance_norm=sizes["instance_norm"],
            variant=sizes["variant"],
            backend=backend,
        )
        if name == "no_mhca":
            sizes["heads"] = 1
        assert model.config == carnet.CARNetConfig(**sizes)
        return model.double(), tensors

    @pytest.mark.parametrize("name", [*FULL, "no_mhca", "no_ccca", "no_cccr"])
    def test_evaluation(self, golden):
        model, file = golden
        for grad in (True, False):
            with torch.set_grad_enabled(grad):
                y = model(file["x"], file["phase"])
            torch.testing.assert_close(y, file["eval_output"], **EXACT)

    @pytest.mark.parametrize("name", FULL)
    def test_training_output_and_every_gradient(self, golden, backend, monkeypatch):
        model, file = golden
        x = file["x"].double()
        if backend == "reference":
            y = model.reference(x, file["phase"], GivenDraws(file["picks"]))
        else:
            layers = iter(file["picks"])

            def given(theta, noise):
                picks = next(layers)
                return theta.gather(1, picks[:, None])[:, 0], None, picks.int()

            monkeypatch.setattr(pool, "sample", given)
            plain = carnet.CARNet(replace(model.config, embedding_dropout=0), backend).double()
            plain.load_state_dict(model.state_dict())
            model = plain
            y = model(x, file["phase"])
        torch.testing.assert_close(y, file["train_output"], **EXACT)
        (y - file["target"]).square().mean().backward()
        ours = {f"grad.{authors_key(n, 'full')}": p.grad for n, p in model.named_parameters()}
        assert set(ours) == {key for key in file if key.startswith("grad.")}
        for key, gradient in ours.items():
            stored = file[key].view_as(gradient).double()  # rounded to float32 in the file
            torch.testing.assert_close(gradient, stored, rtol=2**-24, atol=1e-12, msg=key)
