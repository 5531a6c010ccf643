"""Loads the library that setup.py builds from csrc/, and calls it on torch's current stream."""

import ctypes
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from carnet.errors import CarnetError
from carnet.kernels.checking import variants
from carnet.kernels.noise import Noise

LIBRARY = Path(__file__).with_name("libpool.abi3.so")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class _Call(ctypes.Structure):
    _fields_ = [("stream", ctypes.c_void_p)] + [
        (name, ctypes.c_int64) for name in ("device", "dtype", "batch", "channels", "features")
    ]


class _Noise(ctypes.Structure):
    _fields_ = [("state", ctypes.c_void_p)] + [
        (name, ctypes.c_int64) for name in ("site", "first_sample", "first_channel")
    ]


@cache
def obstacle(card: int | None = None) -> str | None:
    """Say why the extension cannot run on CUDA device `card`, or on the host; None if it can."""
    if not LIBRARY.exists():
        return "the CUDA extension was not built; install again with nvcc on the PATH"
    try:
        library = _library()
    except OSError as error:
        return f"the CUDA extension does not load: {error}"
    if card is None:
        return None
    with torch.cuda.device(card):
        status = library.carnet_probe(ctypes.c_int64(card))
    return f"the CUDA extension cannot use this card: {_describe(status)}" if status else None


def launch(name: str, like: Tensor, channels: int, *arguments: Tensor | Noise | int) -> None:
    """Call `carnet_<name>` with the device, dtype, batch and features of `like` [B, ..., k].

    Tensors must be contiguous. CPU tensors run the kernels' host build, which exists for tests.
    """
    device = like.device
    stream = torch.cuda.current_stream(device).cuda_stream if like.is_cuda else None
    dtype = DTYPES.index(like.dtype)
    call = _Call(stream, like.get_device(), dtype, len(like), channels, like.shape[-1])
    converted = [_convert(argument, device) for argument in arguments]
    if (rehearsed := variants.dry_run.variants) is not None:
        # The features and the alignment choose a width, and empty scratch spares a second launch.
        given = [(variants.specialisation(t), not len(t)) for t in arguments if type(t) is Tensor]
        rehearsed.append((name, like.shape[-1], *given))
        return
    with torch.cuda.device(device) if like.is_cuda else nullcontext():
        status = getattr(_library(), f"carnet_{name}")(ctypes.byref(call), *converted)
    if status:
        raise RuntimeError(f"The CUDA kernel {name} did not launch: {_describe(status)}.")


def _convert(argument: Tensor | Noise | int, device: torch.device) -> Any:
    if isinstance(argument, Tensor):
        return _address(argument, device)
    if isinstance(argument, Noise):
        state, *numbers = argument
        if state.dtype != torch.int64 or state.shape != (2,):
            raise CarnetError("The noise state must be an int64 tensor holding a seed and a step.")
        return ctypes.byref(_Noise(_address(state, device), *numbers))
    return ctypes.c_int64(argument)


def _address(tensor: Tensor, device: torch.device) -> ctypes.c_void_p:
    if tensor.device != device or not tensor.is_contiguous():
        raise CarnetError(
            f"Pooling on {device} needs contiguous tensors there, but got one on {tensor.device} "
            f"with strides {tensor.stride()}."
        )
    return ctypes.c_void_p(tensor.data_ptr())


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(LIBRARY))
    library.carnet_describe.restype = ctypes.c_char_p
    return library


def _describe(status: int) -> str:
    return _library().carnet_describe(ctypes.c_int64(status)).decode()
