"""Questions about a GPU's state."""

import torch


def free_gpu_memory(device: torch.device) -> int:
    """The bytes that tensors can still take, with those that PyTorch holds in its cache."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded in a CUDA graph instead of run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
