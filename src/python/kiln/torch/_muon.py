import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import kiln
from kiln.torch import _muon_shards, _shards
from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group, State
from kiln.torch._fused import FusedOptimizer, Later
from kiln.torch._matrices import as_batch
from kiln.torch._scalars import integer

_ADJUSTMENTS = (None, "original", "match_rms_adamw")


def _uses_muon(group: Group, parameter: torch.Tensor) -> bool:
    return parameter.ndim in (2, 3) if group["use_muon"] is None else bool(group["use_muon"])


def _part(group: Group, use_muon: bool) -> Group:
    """The group as one of the two rules sees it."""
    return group | {"use_muon": use_muon, "betas": group["adamw_betas"]}


class Muon(FusedOptimizer):
    """torch.optim.Muon, with all matrices in each launch, and AdamW for the other parameters.

    A parameter with three axes is a batch of matrices. One with fewer than two, or more than three,
    takes AdamW's step, with its group's `lr` and `weight_decay`. `use_muon` overrides that for a
    group. `heads` cuts the rows of each matrix into that many matrices. The last five options are
    those of kiln.torch.AdamW.
    """

    _kernel_name = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        use_muon: bool | None = None,
        heads: int = 1,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "use_muon": use_muon,
            "heads": heads,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
        }
        super().__init__(
            params, defaults, state_dtype, stochastic_rounding, seed, fused, master_weights
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        # Only now is "params" a list.
        group = self.param_groups.pop()
        self._check_shapes(group, group["params"])
        self.param_groups.append(group)

    def _check_group(self, group: Group) -> None:
        if group["use_muon"] not in (None, True, False):
            raise self._refusal(
                f"argument 'use_muon' must be None, True or False, but got {group['use_muon']!r}"
            )
        for name, count in (("ns_coefficients", 3), ("adamw_betas", 2)):
            if not hasattr(group[name], "__len__") or len(group[name]) != count:
                raise self._refusal(
                    f"argument '{name}' must be {count} numbers, but got {group[name]!r}"
                )
        super()._check_group(_part(group, bool(group["use_muon"])))
        self._require_not_negative(group, "lr", "weight_decay", "momentum", "eps", "adamw_eps")
        for number in group["ns_coefficients"]:
            self._require("ns_coefficients", number, "be finite", math.isfinite)
        for beta in group["adamw_betas"]:
            self._require("adamw_betas", beta, "lie in [0, 1)", lambda x: 0 <= x < 1)
        steps, heads = (integer("Muon", name, group[name]) for name in ("ns_steps", "heads"))
        if not 0 <= steps < 100:
            raise self._refusal(f"argument 'ns_steps' must be from 0 to 99, but got {steps}")
        if heads < 1:
            raise self._refusal(f"argument 'heads' must be 1 or more, but got {heads}")
        if group["adjust_lr_fn"] not in _ADJUSTMENTS:
            raise self._refusal(
                "argument 'adjust_lr_fn' must be None, 'original' or 'match_rms_adamw', "
                f"but got {group['adjust_lr_fn']!r}"
            )

    def _check_shapes(self, group: Group, parameters: list[torch.Tensor]) -> None:
        for place, parameter in enumerate(parameters):
            if not _uses_muon(group, parameter):
                continue
            name = repr(group["param_names"][place]) if "param_names" in group else place
            what = f"parameter {name} of its group has shape {list(parameter.shape)}"
            if parameter.ndim < 2:
                raise self._refusal(f"{what}, which is no matrix; leave 'use_muon' out for it")
            if parameter.shape[-2] % group["heads"] != 0:
                raise self._refusal(f"{what}, whose rows do not divide into {group['heads']} heads")

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        groups = super()._loaded_groups(checkpoint)
        for group, current in zip(groups, self.param_groups, strict=True):
            self._check_loaded_group(group)
            self._check_shapes(group, current["params"])
        return groups

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        return super()._restored(
            where, saved, parameter, _part(group, _uses_muon(group, parameter))
        )

    def _moments(self, group: Group) -> dict[str, str]:
        return (
            {"m": "momentum_buffer"} if group["use_muon"] else {"m": "exp_avg", "v": "exp_avg_sq"}
        )

    def _counts_steps(self, group: Group) -> bool:
        return not group["use_muon"] or bool(group["stochastic_rounding"])

    def _scalars(self, group: Group) -> Arguments:
        scalars = {name: group[name] for name in ("lr", "weight_decay")}
        if not group["use_muon"]:
            beta1, beta2 = group["adamw_betas"]
            return scalars | {"beta1": beta1, "beta2": beta2, "eps": group["adamw_eps"], "step": 1}
        return (
            scalars
            | dict(zip("abc", group["ns_coefficients"], strict=True))
            | {"momentum": group["momentum"], "nesterov": bool(group["nesterov"])}
            | {"eps": group["eps"], "steps": group["ns_steps"]}
            | {"match_rms_adamw": group["adjust_lr_fn"] == "match_rms_adamw"}
        )

    def _update(self) -> None:
        others: list[Arguments] = []
        whole: list[Arguments] = []
        later: Later = []
        first_id = 0
        for group in self.param_groups:
            parts: dict[bool, list[torch.Tensor]] = {False: [], True: []}
            for parameter in group["params"]:
                parts[_uses_muon(group, parameter)].append(parameter)
            others += self._calls(_part(group, False) | {"params": parts[False]}, first_id, later)
            # The longest products start first, so that the processors end together.
            matrices = sorted(parts[True], key=lambda p: -max(p.shape))
            own = _part(group, True) | {"params": matrices}
            calls = self._calls(own, first_id + len(parts[False]), later)
            whole += (as_batch(call, group["heads"]) for call in calls)
            first_id += len(group["params"])

        # Each kernel refuses before it writes. This finds what would stop the second.
        adamw = kiln.kernel("adamw")
        if whole and others:
            adamw._call_each(*(_shards.selected(call, []) for call in others))
            if any(gradient.layout != torch.strided for call in others for gradient in call["g"]):
                raise self._refusal("a gradient is sparse, but must be dense")
        kiln.kernel("muon")._call_each(*whole)
        adamw._call_each(*others)
        for work in later:
            work()

    def _on_shards(self, group: Group, call: Arguments, later: Later) -> Arguments:
        if not group["use_muon"]:
            return super()._on_shards(group, call, later)
        call, step = _muon_shards.separate(call, group["heads"])
        later.append(step.run)
        return call
