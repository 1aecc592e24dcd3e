import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import kiln
from kiln.torch import _muon_shards, _shards
from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group, State
from kiln.torch._fused import FusedOptimizer, _by_device
from kiln.torch._matrices import as_batch
from kiln.torch._scalars import integer, scalar_on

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
        self._require("ns_steps", steps, "be from 0 to 99", lambda x: 0 <= x < 100)
        self._require("heads", heads, "be 1 or more", lambda x: x >= 1)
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
        split: list[_muon_shards.Step] = []
        first_id = 0
        for group in self.param_groups:
            parts: dict[bool, list[torch.Tensor]] = {False: [], True: []}
            for parameter in group["params"]:
                parts[_uses_muon(group, parameter)].append(parameter)
            others += self._calls(_part(group, False) | {"params": parts[False]}, first_id)
            # The longest products start first, so that the processors end together.
            matrices = sorted(parts[True], key=lambda p: -max(p.shape))
            own = _part(group, True) | {"params": matrices}
            for scalars, lists in self._lists(own, first_id + len(parts[False])):
                if _shards.any_sharded(lists["p"]):
                    lists, steps = _muon_shards.separate(scalars, lists, group["heads"])
                    split += steps
                whole.append(scalars | as_batch(lists, group["heads"]))
            first_id += len(group["params"])

        # Each kernel refuses before it writes. This finds what would stop a later one.
        if others or split:
            self._check_later_calls([*others, *(step.scalars for step in split)])
        kiln.kernel("muon")._call_each(*whole)
        kiln.kernel("adamw")._call_each(*others)
        for step in split:
            step.run()

    def _check_later_calls(self, calls: list[Arguments]) -> None:
        for call in calls:
            if not isinstance(call["lr"], torch.Tensor) or call["lr"].is_cpu:
                self._require("lr", call["lr"], "be finite", math.isfinite)
            if any(gradient.is_sparse for gradient in call.get("g", ())):
                raise self._refusal("a gradient is sparse, but must be dense")

    def _lists(self, group: Group, first_id: int) -> list[tuple[Arguments, Arguments]]:
        """For each device, the arguments that its matrices share, and those that each has."""
        found = []
        for device, lists in _by_device(group["params"]).items():
            places, parameters = lists.pop("places"), lists["p"]
            states = self._states_of(parameters)
            scalars = self._scalars(group) | self._loss_scaling()
            lists |= self._state_lists(group, parameters, states)
            if noise := self._noise(group, (first_id + i for i in places)):
                scalars["seed"], lists["tensor_id"] = noise["seed"], noise["tensor_id"]
            if group.get("master_weights"):
                lists["master"] = self._masters(parameters, states)
            found.append(({name: scalar_on(device, x) for name, x in scalars.items()}, lists))
        return found
