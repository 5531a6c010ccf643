import os

import torch

# Triton reads this when a kernel is defined. Only tests that ask for the kernels get them on a CPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
