"""A rule's 8-bit moments, to and from the bfloat16 in which a checkpoint holds them.

bfloat16 holds each code's value exactly, and unlike codes it means the same however it is sharded.
"""

import functools

import torch

import kiln
from kiln._core import Kernel
from kiln.torch import _shards

DTYPES = (torch.int8, torch.uint8)
_DECODE = """
import _state_codes
kernel decode_moment<S: i8 | u8>(codes: S[*n], scales: f32[blocks], values: out bf16[*n]) {
  each i, block in n by 256 { values[i] = bf16(decoded(codes[i], scales[block])) }
}"""
_ENCODE = """
import _state_codes
kernel encode_moment<S: i8 | u8>(
    values: f32[*n], codes: inout S[*n], scales: each out f32[blocks]) {
  each i, block in n by 256 { encode(codes, scales, {i, block}, values[i], 1 << 31, true) }
}"""


@functools.cache
def _kernel(text: str) -> Kernel:
    return kiln.parse(text)


def decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    _kernel(_DECODE)(**_shards.localized({"codes": codes, "scales": scales, "values": values}))
    return values


def encoded(values: torch.Tensor, dtype: torch.dtype, scales: torch.Tensor) -> torch.Tensor:
    """The nearest codes to float32 values. It fills `scales`."""
    codes = torch.empty_like(values, dtype=dtype)
    _kernel(_ENCODE)(**_shards.localized({"values": values, "codes": codes, "scales": scales}))
    return codes
