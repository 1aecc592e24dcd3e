"""bitsandbytes' 8-bit optimizers, with its state and its checkpoints.

A checkpoint's `kiln_version` covers the levels too. Version 1 has those of blockwise.kiln.
"""

import functools
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import kiln
from kiln._errors import ArgumentError
from kiln.torch import _checkpoint, _shards
from kiln.torch._base import Arguments
from kiln.torch._checkpoint import Group, State
from kiln.torch._fused import FusedOptimizer
from kiln.torch._scalars import integer

_BLOCK = 256
_NESTED = "__bnb_optimizer_quant_state__"
# The number that ends the keys of each moment's state. The first moment has signed levels.
_NUMBERS = {"m": "1", "v": "2"}
_LEVELS = """
import blockwise
kernel levels(table: out f32[256], is_signed: bool) {
  each code in 256 { table[code] = blockwise_level(code, is_signed) }
}"""


@functools.cache
def _levels(moment: str, device: torch.device) -> torch.Tensor:
    table = torch.empty(256, dtype=torch.float32, device=device)
    kiln.parse(_LEVELS)(table, moment == "m")
    # The copy waits for the kernel, so that any stream may read the table.
    table.cpu()
    return table


class _EightBit(FusedOptimizer):
    def __init__(
        self, params: ParamsT, defaults: Group, options: Group, rounding: bool, seed: int
    ) -> None:
        for name, allowed in (("args", None), ("is_paged", False), ("amsgrad", False)):
            if options.get(name, allowed) != allowed:
                raise self._refusal(f"argument '{name}' must be {allowed}")
        size = integer(type(self).__name__, "min_8bit_size", options["min_8bit_size"])
        super().__init__(params, defaults | {"min_8bit_size": size}, None, rounding, seed)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, "lr", "eps", "weight_decay", "min_8bit_size")
        for beta in group["betas"]:
            self._require("betas", beta, "lie in [0, 1)", lambda x: 0 <= x < 1)
        if group["state_dtype"] is not None:
            raise self._refusal("a group cannot set 'state_dtype'; raise its 'min_8bit_size'")

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _scalars(self, group: Group) -> Arguments:
        return {name: group[name] for name in ("lr", "weight_decay")}

    def _refuse_shards(self, parameter: torch.Tensor) -> None:
        if _shards.is_sharded(parameter):
            raise self._refusal(
                "a parameter is a DTensor, whose shards would cut across the blocks of 256; use "
                "kiln.torch.AdamW or Lion with state_dtype=torch.bfloat16"
            )

    def _start_state(self, group: Group, parameter: torch.Tensor, state: State) -> None:
        self._refuse_shards(parameter)
        size, device = parameter.numel(), parameter.device
        is_coded = size >= group["min_8bit_size"]
        for moment, key in self._moments(group).items():
            dtype = torch.uint8 if is_coded else torch.float32
            state[key] = torch.zeros(parameter.shape, dtype=dtype, device=device)
            if is_coded:
                scales = torch.zeros(-(-size // _BLOCK), dtype=torch.float32, device=device)
                state["absmax" + _NUMBERS[moment]] = scales
                state["qmap" + _NUMBERS[moment]] = _levels(moment, device)
        super()._start_state(group, parameter, state)

    def _state_lists(
        self, group: Group, parameters: list[torch.Tensor], states: list[State]
    ) -> Arguments:
        lists = super()._state_lists(group, parameters, states)
        device = parameters[0].device
        nothing = torch.empty(0, dtype=torch.float32, device=device)
        for moment in self._moments(group):
            key = "absmax" + _NUMBERS[moment]
            lists[f"{moment}_scales"] = [state.get(key, nothing) for state in states]
            lists[f"{moment}_levels"] = _levels(moment, device)
        return lists

    def state_dict(self) -> dict[str, Any]:
        """As bitsandbytes saves it, with each step count as an int."""
        checkpoint = super().state_dict()
        for key, state in checkpoint["state"].items():
            if "step" in state:
                tensors = {name: value for name, value in state.items() if name != "step"}
                checkpoint["state"][key] = {"step": int(state["step"]), _NESTED: tensors}
        return checkpoint

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        self._refuse_shards(parameter)
        saved = {key: x for key, x in saved.items() if key != _NESTED} | saved.get(_NESTED, {})
        moments = self._moments(group)
        if "step" not in saved or ("state2" in saved and "v" not in moments):
            raise ArgumentError(f"{where} is from another kind of optimizer")
        state = _checkpoint.restored_state(where, saved, parameter, dict.fromkeys(moments.values()))
        for moment, key in moments.items():
            state[key] = _in_memory_order(saved[key]).to(parameter.device, copy=True)
            if state[key].dtype == torch.uint8:
                state |= _restored_scales(where, saved, parameter, moment)
        return state


def _in_memory_order(moment: torch.Tensor) -> torch.Tensor:
    """bitsandbytes fills a moment in row-major order, even one that has channels_last strides."""
    return moment.as_strided((moment.numel(),), (1,)).view(moment.shape)


def _restored_scales(where: str, saved: State, parameter: torch.Tensor, moment: str) -> State:
    scales, levels = (name + _NUMBERS[moment] for name in ("absmax", "qmap"))
    blocks = -(-parameter.numel() // _BLOCK)
    if scales not in saved or saved[scales].shape != (blocks,):
        raise ArgumentError(
            f"{where} needs an '{scales}' of {blocks} scales, one for each {_BLOCK} elements; "
            "bitsandbytes has had such blocks since version 0.44"
        )
    ours = _levels(moment, parameter.device)
    theirs = saved.get(levels, ours).to(ours)
    # bitsandbytes works its levels out in float32, so their last bits differ.
    if theirs.shape != ours.shape or not torch.allclose(theirs, ours, rtol=1e-6, atol=0):
        raise ArgumentError(f"{where} has a '{levels}' other than bitsandbytes' dynamic map")
    return {scales: saved[scales].to(parameter.device, torch.float32, copy=True), levels: ours}


class Lion8bit(_EightBit):
    """bitsandbytes' Lion8bit, fused. A tensor smaller than `min_8bit_size` keeps float32 state.

    `stochastic_rounding` rounds 16-bit weights up or down by noise that `seed` decides.
    """

    _kernel_name = "lion8bit"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": 0.0, "weight_decay": weight_decay}
        options = {"args": args, "min_8bit_size": min_8bit_size, "is_paged": is_paged}
        super().__init__(params, defaults, options, stochastic_rounding, seed)

    def _moments(self, group: Group) -> dict[str, str]:
        return {"m": "state1"}


class AdamW8bit(_EightBit):
    """bitsandbytes' AdamW8bit, fused. A tensor smaller than `min_8bit_size` keeps float32 state.

    As there, `optim_bits` must be 32, and the state has 8. `stochastic_rounding` rounds 16-bit
    weights up or down by noise that `seed` decides.
    """

    _kernel_name = "adamw8bit"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        self._require("optim_bits", optim_bits, "be 32", lambda x: x == 32)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"args": args, "min_8bit_size": min_8bit_size, "is_paged": is_paged}
        super().__init__(
            params, defaults, options | {"amsgrad": amsgrad}, stochastic_rounding, seed
        )

    def _moments(self, group: Group) -> dict[str, str]:
        return {"m": "state1", "v": "state2"}

    def _scalars(self, group: Group) -> Arguments:
        return super()._scalars(group) | {"eps": group["eps"]}
