"""Muon on matrices that are split between ranks.

Each rank advances its part of the momentum, and sends the matrix's owner its part of what is to be
orthogonalized. The owner sends the parts of the result back, and each rank moves its own weights.
"""

import functools
from typing import Any

import torch

import kiln
from kiln._core import Kernel
from kiln.torch import _shards
from kiln.torch._base import Arguments
from kiln.torch._matrices import as_batch, batch_shape
from kiln.torch._owners import Exchange, Tensors

_TEXT = """
import _muon
import _newton_schulz

kernel muon_momentum<G: float, M: float>(
    g: each G[batch?, rows, columns], m: each inout M[batch?, rows, columns],
    x: each out bf16[batch?, rows, columns], momentum: f64, nesterov: bool, grad_scale: f32?,
    found_inf: f32?, counter: each inout f32[]?, seed: u64?, tensor_id: each u32?,
    offset: each i64) {
  check_momentum(momentum)
  let step = step_of(found_inf, counter, false, seed, tensor_id, offset)
  let source = momentum_of(g, m, momentum, nesterov, grad_scale, step)
  for_tiles(batch, rows, columns, fn(item, row, column) {
    x[item, row, column] = bf16(source(item, row, column))
  })
}

kernel muon_descent<P: float, R: i16 | f32>(
    p: each inout P[batch?, rows, columns], x: each bf16[batch?, rows, columns],
    whole_rows: each i64, whole_columns: each i64, lr: f64, weight_decay: f64,
    match_rms_adamw: bool, found_inf: f32?, counter: each inout f32[]?, seed: u64?,
    tensor_id: each u32?, offset: each i64, master: each inout R[batch?, rows, columns]?) {
  check_descent(P(0), R(0), present(master), lr)
  let step = step_of(found_inf, counter, true, seed, tensor_id, offset)
  let factor = shape_factor(whole_rows, whole_columns, match_rms_adamw)
  descend_along(fn(item, row, column) => x[item, row, column], p, master,
                {lr, weight_decay, factor}, step)
}"""


@functools.cache
def _kernel(name: str) -> tuple[Kernel, frozenset[str]]:
    """With the names of its parameters."""
    kernel = kiln.kernel(name) if name == "orthogonalize" else kiln.parse(_TEXT, name)
    return kernel, frozenset(parameter["name"] for parameter in kernel._parameters)


def _call(name: str, arguments: Arguments) -> None:
    kernel, takes = _kernel(name)
    kernel(**{key: value for key, value in arguments.items() if key in takes})


class Step(Exchange):
    """`call` has this rank's parts."""

    def __init__(self, parameters: list[Any], call: Arguments, heads: int) -> None:
        super().__init__(parameters, torch.bfloat16)
        self._shapes = [batch_shape(p.shape, heads) for p in parameters]
        self._call = call | {
            "whole_rows": [shape[1] for shape in self._shapes],
            "whole_columns": [shape[2] for shape in self._shapes],
        }

    def cost(self, place: int) -> int:
        batch, rows, columns = self._shapes[place]
        return batch * rows * columns * min(rows, columns)

    def give(self, places: list[int], parts: Tensors) -> None:
        self._call_on_parts("muon_momentum", places, parts)

    def work(self, places: list[int], wholes: Tensors) -> Tensors:
        x = [whole.view(self._shapes[i]) for i, whole in zip(places, wholes, strict=True)]
        y = list(map(torch.empty_like, x))
        _call("orthogonalize", self._call | {"x": x, "y": y})
        return list(map(torch.Tensor.view_as, y, wholes))

    def take(self, places: list[int], parts: Tensors) -> None:
        self._call_on_parts("muon_descent", places, parts)

    def _call_on_parts(self, name: str, places: list[int], parts: Tensors) -> None:
        x = [part.reshape(batch_shape(part.shape, 1)) for part in parts]
        _call(name, as_batch(_shards.selected(self._call, places), 1) | {"x": x})


def _has_whole_matrices(parameter: Any) -> bool:
    return all(parameter.placements[i].dim < parameter.ndim - 2 for i in _shards.splits(parameter))


def separate(call: Arguments, heads: int) -> tuple[Arguments, Step]:
    """The call for the matrices that this rank holds whole, and the step of the others."""
    parameters = call["p"]
    local = _shards.localized(call) | {"offset": _shards.offsets(parameters)}
    whole: list[int] = []
    split: list[int] = []
    for place, parameter in enumerate(parameters):
        (whole if _has_whole_matrices(parameter) else split).append(place)
    step = Step([parameters[i] for i in split], _shards.selected(local, split), heads)
    return _shards.selected(local, whole), step
