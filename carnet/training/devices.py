"""Choosing a device."""

import os

import torch

from carnet.errors import CarnetError
from carnet.kernels.cards import free_gpu_memory as free_gpu_memory
from carnet.training import ranks


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`, if it is there. "auto" is the current GPU, or else the CPU.

    Among ranks that torchrun launched, each rank's own GPU becomes the current one.
    """
    own_gpu = name in ("auto", "cuda") and ranks.count() > 1 and "LOCAL_RANK" in os.environ
    if own_gpu and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CarnetError(
            f"The device {str(name)!r} is not available here. Use 'auto', 'cpu', or a GPU such as "
            "'cuda:0' that PyTorch can see."
        ) from error


def check_unshared(device: torch.device) -> None:
    """Refuse ranks that are on the same GPU, which NCCL cannot serve."""
    if device.type == "cuda":
        cards = ranks.collect(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(cards)) < len(cards):
            raise CarnetError(
                "Two ranks are on the same GPU. Start one rank for each GPU with device at auto, "
                "or set device to cpu."
            )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else "MPS"
