"""An optimizer's side of torch.amp.GradScaler's protocol.

A scaler asks an optimizer whether it unscales for itself. If not, the scaler unscales the
gradients, waits to learn whether they are finite, and calls `step` only if they are. If so, it sets
the attributes `grad_scale` and `found_inf`, and calls `step` without waiting.
"""

import dataclasses
import functools

import torch

import kiln
from kiln._core import Kernel
from kiln.torch import _shards
from kiln.torch._scalars import scalar_on

_UNSCALE = """
import optim
kernel unscale_gradients<G: float>(g: inout G[*n], scale: f32) {
  each i in n {
    g[i] = select(G == f64, G(unscale(f64(g[i]), scale)), G(unscale(f32(g[i]), scale)))
  }
}"""


@dataclasses.dataclass
class LossScaling:
    """Changed in place, so that a wrapper which forwards only reads of attributes shares it."""

    is_fused: bool
    # A scaler that skips a step calls nothing, so its question is the only sign of that step.
    awaits_step: bool = False
    found_inf: torch.Tensor | None = None

    def answer_scaler(self) -> bool:
        self.awaits_step = not self.is_fused
        return self.is_fused

    def record_step(self, found_inf: torch.Tensor | None) -> None:
        self.awaits_step, self.found_inf = False, found_inf

    def was_skipped(self) -> bool:
        return self.awaits_step or (self.found_inf is not None and bool(self.found_inf))


@functools.cache
def _unscale_kernel() -> Kernel:
    return kiln.parse(_UNSCALE)


def unscale_gradients(parameters: list[torch.Tensor], scale: torch.Tensor) -> None:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            by_device.setdefault(gradient.device, []).append(gradient)
    for device, gradients in by_device.items():
        local = _shards.localized({"gradients": gradients})["gradients"]
        _unscale_kernel()(local, scalar_on(device, scale))
