"""The generator: the same bits everywhere, and dropout that is fair and independent."""

import pytest
import torch
from scipy import stats

from carnet import CARNetConfig
from carnet.kernels import dispatch, noise
from carnet.kernels.language import kernel, tl
from carnet.model.autograd import picks_of
from carnet.model.parity import random_batch, random_model

from .audit import DEVICE, kernels

__all__ = ["TestGenerator"]


@kernel
def _write_bits(out, state, site, first_sample, first_channel):
    row, column = tl.arange(0, 16), tl.arange(0, 32)
    drawn = noise.tile_bits(state, site, first_sample + row // 8, first_channel + row % 8, column)
    tl.store(out + row[:, None] * 32 + column[None, :], drawn)


def stream(seed=2024, step=1, site=0, **offsets):
    return noise.Noise(torch.tensor([seed, step], device=DEVICE), site, **offsets)


class TestGenerator:
    @pytest.mark.parametrize("seed", [0, 2024, 2**32 - 1])
    def test_triton_and_pytorch_draw_the_same_bits(self, seed):
        draw = stream(seed, 77, 3, first_sample=5, first_channel=9_999_990)
        out = torch.zeros(2, 8, 32, dtype=torch.int32, device=DEVICE)
        with kernels(0):
            dispatch.launch(_write_bits, (1,), out, *draw)
        assert torch.equal(out, noise.bits(draw, 2, 8, 32))

    def test_dropout_keeps_its_share_and_the_mean(self):
        ones = torch.ones(16 * 101, 256, device=DEVICE)
        dropped = noise.drop_twin(ones, noise.Dropout(stream(), 0.1, 101))
        assert stats.binomtest(int((dropped == 0).sum()), ones.numel(), 0.1).pvalue > 1e-3
        assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])

    @pytest.mark.parametrize(
        "other",
        [{"seed": 2025}, {"step": 2}, {"site": 1}, {"first_sample": 1}, {"first_channel": 1}],
    )
    def test_neighbouring_streams_are_independent(self, other):
        first, second = (
            (noise.uniform(draw, 8, 64, 256).cpu() * 8).long()
            for draw in (stream(), stream(**other))
        )
        assert stats.chisquare(torch.bincount((8 * first + second).flatten())).pvalue > 1e-3

    def test_layers_with_equal_scores_draw_differently(self):
        config = CARNetConfig(50, 8, 4, 4, 16, 16, 16, 2, layers=2)
        model = random_model(config).to(DEVICE)
        for layer in model.layers:
            layer.score.weight.data.zero_()
        y = model(*(t.to(DEVICE) for t in random_batch(config, 4)))
        first, second = picks_of(y.grad_fn)
        assert (first == second).float().mean() < 0.2
