"""Calls Kiln's library kernels on torch tensors, through host.cpp."""

import ctypes
import functools

import torch
from support.program import binary_path

DTYPES = {torch.float32: b"f32", torch.bfloat16: b"bf16", torch.float16: b"f16"}
SCALAR_KINDS = {bool: b"flag", int: b"integer", float: b"real"}


class Item(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kind", ctypes.c_char_p),
        ("number", ctypes.c_double),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_int64),
        ("is_on_gpu", ctypes.c_bool),
    )


@functools.cache
def _entry_point():
    function = ctypes.CDLL(str(binary_path().parent / "kiln_test_host.so")).kiln_test_call
    function.argtypes = (ctypes.c_char_p, ctypes.c_bool, ctypes.POINTER(Item), ctypes.c_size_t)
    function.restype = ctypes.c_char_p
    return function


def _item(name, value):
    if not isinstance(value, torch.Tensor):
        return Item(name.encode(), SCALAR_KINDS[type(value)], value)
    assert value.is_contiguous()
    return Item(
        name.encode(), DTYPES[value.dtype], 0, value.data_ptr(), value.numel(), value.is_cuda
    )


def call(kernel, *, interpret=False, **arguments):
    """Launches on the default stream, which is also torch's."""
    items = (Item * len(arguments))(*(_item(*argument) for argument in arguments.items()))
    if error := _entry_point()(kernel.encode(), interpret, items, len(items)):
        raise RuntimeError(error.decode())
