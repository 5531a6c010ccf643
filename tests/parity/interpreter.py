"""Teaches Triton's interpreter bf16 and the hardware's tanh, and spares it repeated work.

The interpreter keeps bf16 as the bits in a uint16, and silently does integer arithmetic on them.
Importing this module patches private names of Triton 3.6 to 3.8. `TestInterpreter` shows whether
the patches still hold.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_bf16(operand):
    return type(operand) is TensorHandle and operand.dtype.scalar.name == "bf16"


def _widened(operand):
    if not _is_bf16(operand):
        return operand
    return TensorHandle(torch.tensor(operand.data).view(torch.bfloat16).float().numpy(), tl.float32)


def _narrowed(numbers):
    return TensorHandle(torch.tensor(numbers).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _through_fp32(name, rounds):
    """Make the builder's method `name` compute bf16 operands in fp32."""
    stock = getattr(InterpreterBuilder, name)

    def method(builder, *operands):
        if not any(map(_is_bf16, operands)):
            return stock(builder, *operands)
        result = stock(builder, *map(_widened, operands))
        return _narrowed(result.data) if rounds and result.data.dtype == np.float32 else result

    setattr(InterpreterBuilder, name, method)


def _cast(builder, source, to, stock=InterpreterBuilder.cast_impl):
    source = _widened(source)
    return _narrowed(source.data) if to.scalar == tl.bfloat16 else stock(builder, source, to)


def _sum(reduction, x, stock=interpreter.ReduceOps.sum):
    assert x.dtype != tl.bfloat16, "sum in fp32"
    return stock(reduction, x)


def _assembly(builder, text, constraints, operands, *_):
    """tanh, with the 11 bits that the instruction promises. Launches here are serial already."""
    if text.startswith("griddepcontrol"):
        return SimpleNamespace(get_result=lambda _: builder.get_int32(0))
    assert text.startswith("tanh.approx.f32"), text
    fraction, exponent = np.frexp(np.tanh(operands[0].data))
    rounded = np.ldexp(np.round(fraction * 2**11) / 2**11, exponent)
    return SimpleNamespace(get_result=lambda _: TensorHandle(rounded, tl.float32))


def _patch_tensor(tensor, scope, stock=interpreter._patch_lang_tensor):
    """Triton 3.6 reads a loop's bounds in a way that NumPy 2.4 refuses."""
    stock(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


_cached_dtype = cache(interpreter._get_np_dtype)  # which builds its table at each call


def _numpy_dtype(dtype):
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _cached_dtype(dtype.scalar)


_fields = {}  # of each type and of its tensors, since working them out takes a third of the time


def _block_type(self, element_ty, shape, stock=tl.block_type.__init__):
    if (key := (element_ty.name, *shape)) not in _fields:
        stock(self, element_ty, shape)
        _fields[key] = vars(self)
    self.__dict__ = _fields[key]


def _tensor(self, handle, type, stock=tl.tensor.__init__):
    if type.name not in _fields:
        stock(self, None, type)
        _fields[type.name] = vars(self)
    self.__dict__ = {**_fields[type.name], "handle": handle}


@cache
def _prepared(function):
    """The interpreter patches the whole language again at each call of a helper. Once is enough."""
    interpreter._patch_lang(function.fn)
    return function.rewrite()


for _name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
    _through_fp32(_name, rounds=True)
_through_fp32("create_dot", rounds=False)
tl.block_type.__init__, tl.tensor.__init__ = _block_type, _tensor
InterpreterBuilder.cast_impl = _cast
InterpreterBuilder.get_bf16 = lambda _, number: _narrowed(np.array([number], np.float32))
InterpreterBuilder.create_inline_asm = _assembly
interpreter.ReduceOps.sum = _sum
interpreter._patch_lang_tensor = _patch_tensor
interpreter._get_np_dtype = _numpy_dtype
interpreter.np_erf_fp32 = lambda x: torch.tensor(x).erf().numpy()
interpreter.InterpretedFunction.__call__ = lambda f, *args, **named: _prepared(f)(*args, **named)
# Its checks for overflow triple the integer arithmetic, and report nothing outside debug mode.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
