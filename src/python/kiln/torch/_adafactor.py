from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from kiln._errors import ArgumentError
from kiln.torch import _checkpoint, _gathered, _shards
from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group, State
from kiln.torch._fused import FusedOptimizer, Later


def _zeros(parameter: torch.Tensor) -> State:
    """In torch's shapes. It is small, so it is at least float32, and factors are not sharded."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if parameter.ndim < 2:
        return {"variance": torch.zeros_like(parameter, dtype=dtype)}
    *batch, rows, columns = parameter.shape
    return {
        "row_var": torch.zeros((*batch, rows, 1), dtype=dtype, device=parameter.device),
        "col_var": torch.zeros((*batch, 1, columns), dtype=dtype, device=parameter.device),
    }


class Adafactor(FusedOptimizer):
    """torch.optim.Adafactor, fused. A step never waits for the GPU, and can be captured.

    `foreach` is accepted and changes nothing. The other keyword-only options are those of `AdamW`.
    """

    _kernel_name = "adafactor"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "beta2_decay": beta2_decay,
            "eps": eps,
            "d": d,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
        }
        super().__init__(params, defaults, None, stochastic_rounding, seed, fused, master_weights)

    def state_dict(self) -> dict[str, Any]:
        """As torch's Adafactor would save it, with step counts on the CPU."""
        checkpoint = super().state_dict()
        for key, state in checkpoint["state"].items():
            if "step" in state:
                checkpoint["state"][key] = state | {"step": state["step"].cpu()}
        return checkpoint

    def _check_betas(self, group: Group) -> None:
        """It has none."""

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, "lr", "weight_decay")
        self._require("beta2_decay", group["beta2_decay"], "be 0 or less", lambda x: x <= 0)
        self._require("d", group["d"], "be 1 or more", lambda x: x >= 1)
        if not hasattr(group["eps"], "__len__") or len(group["eps"]) != 2:
            raise self._refusal(f"argument 'eps' must be a pair, but got {group['eps']!r}")
        first, second = group["eps"]
        for eps in (0 if first is None else first, second):
            self._require("eps", eps, "be 0 or more", lambda x: x >= 0)
        if group["state_dtype"] is not None:
            raise self._refusal("a group cannot set 'state_dtype'; the state is float32 or wider")

    def _on_shards(self, group: Group, call: Arguments, later: Later) -> Arguments:
        is_split = [bool(_shards.splits(parameter)) for parameter in call["p"]]
        return _shards.localized(_gathered.set_aside(self._kernel_name, call, is_split, later))

    def _moments(self, group: Group) -> dict[str, str]:
        return {}

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _scalars(self, group: Group) -> Arguments:
        names = ("lr", "beta2_decay", "d", "weight_decay", "maximize")
        return {name: group[name] for name in names} | dict(
            zip(("eps1", "eps2"), group["eps"], strict=True)
        )

    def _start_state(self, group: Group, parameter: torch.Tensor, state: State) -> None:
        state.update(_zeros(parameter))
        super()._start_state(group, parameter, state)

    def _state_lists(
        self, group: Group, parameters: list[torch.Tensor], states: list[State]
    ) -> Arguments:
        lists = super()._state_lists(group, parameters, states)
        for name in ("row_var", "col_var"):
            lists[name] = [state[name].view(-1) if name in state else None for state in states]
        return lists | {"variance": [state.get("variance") for state in states]}

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        zeros = _zeros(parameter)
        if saved.keys() != {"step", *zeros}:
            raise ArgumentError(
                f"{where} has {sorted(saved)}, but must have {sorted({'step', *zeros})}; another "
                "kind of optimizer saved it"
            )
        state = _checkpoint.restored_state(where, {"step": saved["step"]}, parameter, {})
        for name, like in zeros.items():
            subject = f"{where} has a '{name}'"
            value = saved[name]
            # torch keeps a DTensor's state in DTensors, and chooses their placements by size.
            if _shards.is_sharded(value) and _shards.is_sharded(parameter):
                is_split = _shards.is_sharded(like)
                value = (
                    value.redistribute(placements=like.placements)
                    if is_split
                    else value.full_tensor()
                )
            state[name] = _checkpoint.restored_tensor(subject, value, like, like.dtype)
        return state
