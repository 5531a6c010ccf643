"""The self-check: wrong kernels give way to their twins, and right ones never do."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from carnet import CARNetConfig, CarnetError
from carnet.kernels import dispatch, extension, pool
from carnet.kernels.checking import arguments, selfcheck, variants
from carnet.kernels.checking.agreement import Call
from carnet.kernels.language import cdiv, kernel, tl
from carnet.kernels.noise import Noise
from carnet.model.module import CARNet
from carnet.model.parity import random_model
from carnet.training.plan import Plan
from carnet.training.scoring import score
from carnet.training.step import Step
from carnet.training.trainer import seeded
from carnet.training.windows import Windows

from .audit import DEVICE, as_on_a_card, require_extension
from .pool import normal

__all__ = ["TestSelfCheck"]


@kernel
def _add_scaled(x, gain, total, out, rows, WRONG: tl.constexpr, BM: tl.constexpr):
    row = tl.program_id(0) * BM + tl.arange(0, BM)
    at, live = row[:, None] * 32 + tl.arange(0, 32)[None, :], (row < rows)[:, None]
    term = tl.load(x + at, live).to(tl.float32) * tl.load(gain + tl.arange(0, 32))[None, :]
    if WRONG:
        term = tl.where((row == rows - 1)[:, None], 0.0, term)
    tl.store(total + at, tl.load(total + at, live) + term, live)
    tl.store(out + at, term.to(out.dtype.element_ty), live)


def twin(x, gain, total):
    total += x * gain
    return (x * gain).to(x.dtype)


def add_scaled(wrong):
    """An operation that loses its last row if `wrong(x)`, and the rows of its real launches."""
    launched = []

    def launcher(x, gain, total):
        out, tile, real = torch.empty_like(x), 16 if len(x) < 100 else 512, not rehearsing()
        launched.extend([len(x)] * real)
        grid = (cdiv(len(x), tile),)
        dispatch.launch(_add_scaled, grid, x, gain, total, out, len(x), wrong(x), tile)
        return out

    return dispatch.Operation(launcher, twin), launched


def rehearsing():
    return variants.dry_run.variants is not None


def assert_right(operation, rows, dtype=torch.float32, gain=2.0):
    x = normal(rows, 32, dtype=dtype)
    flat = torch.ones(32 + rows * 32 + 5, device=DEVICE)
    gains, total = flat[:32].fill_(gain), flat[32:-5].view(rows, 32)
    assert torch.equal(operation(x, gains, total), x * gain)
    assert torch.equal(total, 1 + x.float() * gain)  # once, though the check ran it several times
    assert flat[-5:].tolist() == [1] * 5


def train_and_score(model, values, batch, **plan):
    config = model.config
    truth = values.clone().index_fill_(0, torch.arange(0, len(values), 3, device=DEVICE), torch.nan)
    origins = torch.arange(batch, device=DEVICE) + config.lookback
    windows = Windows(values, truth, torch.arange(len(values)).to(DEVICE), origins, config.horizon)
    step = Step(model.to(DEVICE), windows, Plan(batch_size=batch, **plan), config.lookback)
    step.begin(torch.arange(batch), 1e-3)
    step()
    score([model], windows, precision=plan["precision"])


class TestSelfCheck:
    @pytest.fixture(autouse=True)
    def first_use(self):
        with as_on_a_card() as patch:
            patch.setattr(selfcheck, "_by_signature", {})
            patch.setattr(selfcheck, "_by_variants", {})
            self.patch = patch
            yield

    def test_a_right_kernel_is_checked_once_for_each_tile_and_dtype(self):
        operation, launched = add_scaled(lambda x: False)
        for rows, dtype, checked in [
            (20, torch.float32, True),
            (20, torch.float32, False),
            (48, torch.float32, False),
            (200, torch.float32, True),
            (20, torch.bfloat16, True),
        ]:
            launched.clear()
            assert_right(operation, rows, dtype)
            assert launched == [rows] * (3 if checked else 1)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_one_wrong_row_in_thousands_gives_way_for_that_tile_alone(self, dtype):
        operation, launched = add_scaled(lambda x: len(x) >= 100)
        with pytest.warns(RuntimeWarning, match=r"`selfcheck.launcher` disagrees.* on .*Triton 3"):
            assert_right(operation, 5000, dtype)
        launched.clear()
        assert_right(operation, 300, dtype)
        assert not launched
        assert_right(operation, 20, dtype)
        assert launched

    def test_a_fault_that_zeros_hide_is_found(self):
        with pytest.warns(RuntimeWarning, match="disagrees"):
            assert_right(add_scaled(lambda x: True)[0], 20, gain=0.0)

    def test_a_fault_that_comes_and_goes_is_found(self):
        calls = count()
        operation, _ = add_scaled(lambda x: not rehearsing() and next(calls) == 0)
        with pytest.warns(RuntimeWarning, match="now and then"):
            assert_right(operation, 20)

    def test_a_kernel_that_cannot_start_gives_way(self):
        operation, _ = add_scaled(lambda x: False)
        self.patch.setattr(dispatch, "_start", lambda *launch: 1 / 0)
        with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
            assert_right(operation, 20)

    def test_a_twin_that_cannot_run_leaves_the_kernel_in_place(self):
        operation, _ = add_scaled(lambda x: False)
        operation.twin = lambda *args: 1 / 0
        with pytest.warns(RuntimeWarning, match="could not be checked"):
            assert_right(operation, 20)

    def test_a_small_wrong_update_is_found(self):
        def launcher(weights, gradient):
            if not rehearsing():
                weights.sub_(gradient, alpha=1.1e-3)

        def descend(weights, gradient):
            weights.sub_(gradient, alpha=1e-3)

        operation = dispatch.Operation(launcher, descend)
        weights = torch.ones(100, device=DEVICE)
        with pytest.warns(RuntimeWarning, match="argument 0"):
            operation(weights, torch.ones_like(weights))
        assert weights.tolist() == pytest.approx([0.999] * 100)

    def test_strict_raises_for_new_and_known_faults(self):
        operation, _ = add_scaled(lambda x: True)
        for _ in range(2):
            with selfcheck.strict(), pytest.raises(CarnetError, match="disagrees"):
                assert_right(operation, 20)

    def test_a_capture_puts_the_check_off(self):
        operation, launched = add_scaled(lambda x: False)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(selfcheck, "is_capturing", lambda device: True)
            assert_right(operation, 20)
        assert len(launched) == 1
        assert_right(operation, 20)
        assert len(launched) == 4

    def test_threads_wait_for_one_verdict(self):
        operation, _ = add_scaled(lambda x: True)
        barrier = threading.Barrier(4)

        def work(rows):
            barrier.wait()
            assert_right(operation, rows)

        with pytest.warns(RuntimeWarning) as warned, ThreadPoolExecutor(4) as threads:
            list(threads.map(work, [20, 21, 22, 23]))
        assert len(warned) == 1

    def test_short_memory_checks_a_slice_with_the_same_tile(self):
        operation, launched = add_scaled(lambda x: True)
        self.patch.setattr(selfcheck, "_free_memory", lambda device: 2**21)
        with pytest.warns(RuntimeWarning, match="disagrees"):
            assert_right(operation, 4096)
        assert set(launched) == {256}

    def test_the_calls_of_a_step_can_be_sliced(self):
        verdicts = set()

        def supervisor(operation, args, kwargs):
            call = Call(args, kwargs)
            needed = selfcheck._ROOM * arguments.size(
                [call, variants.rehearse(operation.launcher, *call)[1]]
            )
            self.patch.setattr(selfcheck, "_free_memory", lambda device: needed - 1)
            if any(len(t) == 6 * 19 for t in arguments.tensors(call) if t.ndim):
                verdicts.add((operation.name, selfcheck.examine(operation, call)))
            return operation.twin(*args, **kwargs)

        model = random_model(CARNetConfig(19, 12, 7, 5, 16, 8, 24, 2, dropout=0.1))
        with dispatch.supervised(supervisor):
            train_and_score(model, normal(40, 19), 6, precision="bf16")
        assert {fault for _, fault in verdicts} == {""}, verdicts

    def test_wrong_pooling_gives_way(self):
        require_extension()
        theta = normal(4, 50, 16)
        noise, launch = Noise(torch.tensor([1, 2], device=DEVICE)), extension.launch
        self.patch.setattr(
            extension, "launch", lambda name, like, channels, *rest: launch(name, like, 49, *rest)
        )
        with pytest.warns(RuntimeWarning, match="`pool.sample`"):
            drawn = pool.sample(theta, noise)
        assert all(map(torch.equal, drawn, pool.sample_twin(theta, noise)))

    def test_tied_draws_raise_no_alarm(self):
        require_extension()
        theta = torch.full((8, 300, 64), 3e5, device=DEVICE)  # keeps five bits of the noise
        pool.sample(theta, Noise(torch.tensor([1, 2], device=DEVICE)))
        assert list(selfcheck._by_variants.values()) == [""]

    @pytest.mark.parametrize("precision", ["fp32", "bf16"])
    @pytest.mark.parametrize(
        ("batch", "config"),
        [(1, CARNetConfig(1, 1, 2, 1, 2, 1, 1, 1)), (2, CARNetConfig(17, 12, 5, 6, 16, 8, 16, 2))],
        ids=["tiny", "flat"],
    )
    def test_awkward_data_raises_no_alarm(self, batch, config, precision):
        values = normal(30, config.channels)
        values[:, 1:4], values[:, 4:6] = 0, 0.1
        values[:, 6:9] = 50 + values[:, 6:9] * 1e-4
        model = seeded(lambda: CARNet(config, "fused"), 0)
        train_and_score(model, values, batch, precision=precision, loss="l1")
        assert set(selfcheck._by_variants.values()) == {""}

    def test_a_gradient_of_zeros_raises_no_alarm(self):
        model = random_model(CARNetConfig(17, 12, 5, 6, 16, 8, 16, 2))
        model.project.weight.data.zero_()
        train_and_score(model, normal(30, 17), 2, precision="bf16")
        assert set(selfcheck._by_variants.values()) == {""}

    def test_a_twin_in_tf32_raises_no_alarm(self):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("medium")
        try:
            model = random_model(CARNetConfig(9, 32, 16, 6, 32, 16, 32, 2))
            train_and_score(model, normal(60, 9), 4, precision="fp32")
        finally:
            torch.set_float32_matmul_precision(before)
        assert set(selfcheck._by_variants.values()) == {""}

    def test_copies_keep_strides_alignment_and_overlaps(self):
        flat = torch.arange(100.0, device=DEVICE)
        given = [flat[3:43].view(4, 10)[:, :5], {"tail": flat[33:50]}, flat[60:].unfold(0, 30, 1)]
        first, rest, windows = copy = arguments.copied(given)
        assert arguments.signature(copy) == arguments.signature(given)
        torch.testing.assert_close(copy, given)
        first.zero_()
        assert (rest["tail"][0], flat[33]) == (0, 33)
        assert arguments.size(windows) == 40 * 4
