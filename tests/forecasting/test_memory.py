from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import profile

from carnet import CarnetError
from carnet.forecasting import memory
from carnet.model.config import CARNetConfig
from carnet.model.module import CARNet
from carnet.training.plan import Plan
from carnet.training.step import Step
from carnet.training.windows import Windows


@pytest.mark.parametrize(
    "sizes", [{"d_model": 64, "d_ff": 64}, {"d_model": 16, "d_ff": 512, "layers": 2}]
)
def test_the_check_asks_for_no_more_than_a_step_takes(sizes, monkeypatch):
    config, rows = CARNetConfig(channels=500, horizon=24, d_core=8, **sizes), 160
    with profile(profile_memory=True) as profiler:
        values = torch.zeros(rows, config.channels)
        windows = Windows(values, values, torch.arange(rows), torch.arange(96, 100), 24)
        step = Step(CARNet(config), windows, Plan(batch_size=4), 96)
        step.begin(torch.arange(4), 1e-3)
        step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    peak = max(accumulate(each.nbytes() for each in events if each.name() == "[memory]"))

    def check(free):
        monkeypatch.setattr(
            memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=free)
        )
        memory.check_training(config, 4, rows, torch.device("cpu"))

    check(peak)
    with pytest.raises(CarnetError, match="smaller batch_size"):
        check(peak // 4)
