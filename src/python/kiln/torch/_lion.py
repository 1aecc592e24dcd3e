from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group
from kiln.torch._fused import FusedOptimizer


class Lion(FusedOptimizer):
    """lion-pytorch's Lion, fused. In float32 it gives the bits of that package's eager step.

    `use_triton` is accepted and changes nothing. With `decoupled_weight_decay`, the decay is
    divided by the `lr` given here. The keyword-only options are those of `AdamW`.
    """

    _kernel_name = "lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        *,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        self._require("lr", lr, "be positive", lambda x: x > 0)
        self._decay_divisor = float(lr) if decoupled_weight_decay else 1.0
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(
            params, defaults, state_dtype, stochastic_rounding, seed, fused, master_weights
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_decay_divisor": self._decay_divisor}

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, "lr")
        self._require("weight_decay", group["weight_decay"], "be a number", lambda x: x == x)
        for beta in group["betas"]:
            self._require("betas", beta, "lie in [0, 1]", lambda x: 0 <= x <= 1)

    def _moments(self, group: Group) -> dict[str, str]:
        return {"m": "exp_avg"}

    def _counts_steps(self, group: Group) -> bool:
        return bool(group["stochastic_rounding"])

    def _scalars(self, group: Group) -> Arguments:
        decay = group["weight_decay"]
        if self._decay_divisor != 1:
            decay = decay / self._decay_divisor
        return {"lr": group["lr"], "weight_decay": decay}
