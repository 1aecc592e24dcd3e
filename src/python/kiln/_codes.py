"""The kernels between 8-bit moments and their values, for each framework. See _state_codes.kiln."""

import functools

import kiln
from kiln._core import Kernel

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
def decoder() -> Kernel:
    return kiln.parse(_DECODE)


@functools.cache
def encoder() -> Kernel:
    return kiln.parse(_ENCODE)
