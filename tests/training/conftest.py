import pytest
import torch

from carnet import CARNetConfig
from carnet.training.devices import pick_device
from carnet.training.windows import Windows


@pytest.fixture
def config():
    return CARNetConfig(3, 12, 6, 8, 16, 8, 16, 2)


@pytest.fixture
def splits():
    """Training and validation windows of three noisy waves."""
    rows = torch.arange(200)
    values = torch.sin(rows[:, None] * torch.pi / 4 + torch.arange(3))
    values += 0.2 * torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    values, rows = values.to(pick_device()), rows.to(pick_device())
    training = Windows(values, values, rows, rows[:145], 6)
    return training, training.at(rows[150:195])
