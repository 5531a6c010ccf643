import os

import pytest
import torch

pytest.register_assert_rewrite("tests.parity")

# Triton reads this when a kernel is defined. Only tests that ask for the kernels get them on a CPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    # A kernel that gave way to its twin would pass every test.
    config.addinivalue_line("filterwarnings", "error:The kernel:RuntimeWarning")
