"""The kernel that gives master weights whole, for each framework. See _step.kiln."""

import functools

import kiln
from kiln._core import Kernel

_READ = """
import _step
kernel read_master_weights<P: float, R: i16 | f32>(
    p: P[*n], masters: out f32[*n], master: R[*n]?) {
  let weights = weights_in(p, master)
  each i in n { masters[i] = weights.at(i, f32) }
}"""


@functools.cache
def reader() -> Kernel:
    return kiln.parse(_READ)
