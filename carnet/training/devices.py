"""Choosing a device."""

import torch

from carnet.errors import CarnetError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`, if it is there. "auto" is the current GPU, or else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CarnetError(
            f"The device {str(name)!r} is not available here. Use 'auto', 'cpu', or a GPU such as "
            "'cuda:0' that PyTorch can see."
        ) from error


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})" if device.type == "cpu" else "MPS"
