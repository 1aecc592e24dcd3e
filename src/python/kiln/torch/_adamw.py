from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group
from kiln.torch._fused import FusedOptimizer


class AdamW(FusedOptimizer):
    """torch.optim.AdamW, fused.

    A step is always one kernel that can be captured, so `foreach` and `capturable` change nothing.
    With `fused`, it undoes a GradScaler's scale itself. `state_dtype` is the moments', by default
    the parameter's, or float32 for float16. `stochastic_rounding` rounds 16-bit weights up or down
    by noise that `seed` decides. With `master_weights`, they are instead the nearest to weights in
    float32, which take the steps.
    """

    _kernel_name = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        master_weights: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        super().__init__(
            params, defaults, state_dtype, stochastic_rounding, seed, fused, master_weights
        )

    def state_dict(self) -> dict[str, Any]:
        """As torch's AdamW would save it, which keeps step counts on the CPU unless told not to."""
        checkpoint = super().state_dict()
        states = checkpoint["state"]
        for group in checkpoint["param_groups"]:
            if group["fused"] or group["capturable"]:
                continue
            for key in group["params"]:
                if "step" in states.get(key, ()):
                    states[key] = states[key] | {"step": states[key]["step"].cpu()}
        return checkpoint

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, "lr", "eps", "weight_decay")
        for beta in group["betas"]:
            self._require("betas", beta, "lie in [0, 1)", lambda x: 0 <= x < 1)
        if group["differentiable"]:
            raise self._refusal("argument 'differentiable' must be False: a step has no gradient")
        if not group["decoupled_weight_decay"]:
            raise self._refusal("a group cannot turn 'decoupled_weight_decay' off")

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        """As torch's AdamW reads a checkpoint of Adam."""
        return [x | {"decoupled_weight_decay": True} for x in super()._loaded_groups(checkpoint)]

    def _moments(self, group: Group) -> dict[str, str]:
        moments = {"m": "exp_avg", "v": "exp_avg_sq"}
        return moments | {"v_max": "max_exp_avg_sq"} if group["amsgrad"] else moments

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _scalars(self, group: Group) -> Arguments:
        scalars = {name: group[name] for name in ("lr", "eps", "weight_decay", "maximize")}
        # The kernel adds each parameter's counter to `step`.
        return scalars | {"step": 1}
