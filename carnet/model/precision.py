"""Which dtype the products use."""

import torch

from carnet.errors import CarnetError

PRECISIONS = ("auto", "fp32", "bf16")


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulating it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision not in PRECISIONS:
        raise CarnetError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    low = has_bf16(device) if precision == "auto" else precision == "bf16"
    return torch.bfloat16 if low else torch.float32


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Run a plain module's products in `dtype`, in a way that a CUDA graph can capture."""
    return (
        torch.autocast(device.type, enabled=False)
        if dtype == torch.float32
        else (torch.autocast(device.type, dtype, cache_enabled=False))
    )
