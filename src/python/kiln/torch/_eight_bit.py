"""bitsandbytes' 8-bit optimizers, with its state and its checkpoints.

A checkpoint's `kiln_version` covers the levels too. Version 1 has those of blockwise.kiln.
"""

import functools
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import kiln
from kiln._errors import ArgumentError
from kiln.torch import _bitsandbytes, _checkpoint, _eight_bit_shards, _master
from kiln.torch._base import Arguments
from kiln.torch._bitsandbytes import BLOCK, NESTED
from kiln.torch._checkpoint import Group, State
from kiln.torch._fused import FusedOptimizer, Later
from kiln.torch._scalars import real

# The number that ends the keys of each moment's state. The first moment has signed levels.
_NUMBERS = {"m": "1", "v": "2"}
_LEVELS = """
import blockwise
kernel levels(table: out f32[256], is_signed: bool) {
  each code in 256 { table[code] = blockwise_level(code, is_signed) }
}"""


@functools.cache
def _levels(moment: str, device: torch.device) -> torch.Tensor:
    """All optimizers' kernels read this one table, so state and checkpoints get copies."""
    table = torch.empty(256, dtype=torch.float32, device=device)
    kiln.parse(_LEVELS)(table, moment == "m")
    # The copy waits for the kernel, so that any stream may read the table.
    table.cpu()
    return table


class _EightBit(FusedOptimizer):
    # Which back end of bitsandbytes saved the checkpoint that is being loaded, if that is known.
    _saved_on: str | None = None

    def __init__(self, params: ParamsT, defaults: Group, options: Group) -> None:
        for name, allowed in (("args", None), ("is_paged", False), ("amsgrad", False)):
            if options.get(name, allowed) != allowed:
                raise self._refusal(f"argument '{name}' must be {allowed}")
        size = real(type(self).__name__, "min_8bit_size", options["min_8bit_size"])
        defaults = defaults | {"min_8bit_size": int(size) if size.is_integer() else size}
        super().__init__(
            params,
            defaults,
            None,
            options["stochastic_rounding"],
            options["seed"],
            options["fused"],
            options["master_weights"],
        )

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, "lr", "eps", "weight_decay")
        self._require("min_8bit_size", group["min_8bit_size"], "be a number", lambda x: x == x)
        for beta in group["betas"]:
            self._require("betas", beta, "lie in [0, 1)", lambda x: 0 <= x < 1)
        if group["state_dtype"] is not None:
            raise self._refusal("a group cannot set 'state_dtype'; raise its 'min_8bit_size'")

    def _counts_steps(self, group: Group) -> bool:
        return True

    def _scalars(self, group: Group) -> Arguments:
        return {name: group[name] for name in ("lr", "weight_decay")}

    def _on_shards(self, group: Group, call: Arguments, later: Later) -> Arguments:
        return _eight_bit_shards.localized(self._kernel_name, call, later)

    def _own_levels(self, moment: str, device: torch.device) -> torch.Tensor:
        """The copy that this optimizer's state holds, for all of its parameters."""
        tables: dict[object, torch.Tensor] = vars(self).setdefault("_tables", {})
        if (moment, device) not in tables:
            tables[moment, device] = _levels(moment, device).clone()
        return tables[moment, device]

    def _is_coded(self, group: Group, parameter: torch.Tensor) -> bool:
        settings = {"optim_bits": 8, "min_8bit_size": group["min_8bit_size"]}
        for name, value in _bitsandbytes.overrides_of(parameter).items():
            if name not in settings:
                raise self._refusal(
                    f"bitsandbytes' GlobalOptimManager overrides '{name}' for a parameter; give "
                    "that parameter a group of its own"
                )
            settings[name] = value
        return bool(settings["optim_bits"] == 8 and parameter.numel() >= settings["min_8bit_size"])

    def _start_state(self, group: Group, parameter: torch.Tensor, state: State) -> None:
        size, device = parameter.numel(), parameter.device
        is_coded = self._is_coded(group, parameter)
        for moment, key in self._moments(group).items():
            dtype = torch.uint8 if is_coded else torch.float32
            state[key] = torch.zeros_like(
                parameter, dtype=dtype, memory_format=torch.contiguous_format
            )
            if is_coded:
                scales = torch.zeros(-(-size // BLOCK), dtype=torch.float32, device=device)
                state["absmax" + _NUMBERS[moment]] = scales
                state["qmap" + _NUMBERS[moment]] = self._own_levels(moment, device)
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
                tensors = dict(state)
                outside: State = {"step": int(tensors.pop("step"))}
                if _master.KEY in tensors:
                    outside[_master.KEY] = tensors.pop(_master.KEY)
                for moment, number in _NUMBERS.items():
                    if (name := "qmap" + number) in tensors:
                        # Whoever resets state by zeroing it zeroes these too.
                        tensors[name].copy_(_levels(moment, tensors[name].device))
                checkpoint["state"][key] = outside | {NESTED: tensors}
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any], *, saved_on: str | None = None) -> None:
        """`saved_on` says whether bitsandbytes ran on "cpu" or "cuda", where nothing else tells."""
        if saved_on not in (None, "cpu", "cuda"):
            raise self._refusal(
                f"argument 'saved_on' must be 'cpu' or 'cuda', but got {saved_on!r}"
            )
        self._saved_on = saved_on
        super().load_state_dict(state_dict)

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        # torch unflattens by the names of the live state, and finds nothing under them.
        if any(isinstance(state.get("state1"), dict) for state in checkpoint["state"].values()):
            raise self._refusal(
                "the checkpoint has an empty 'state1'; 8-bit state is nested, so save and load it "
                "without flatten_optimizer_state_dict"
            )
        if self._saved_on is None:
            possible = {"cpu", "cuda"}
            for state in checkpoint["state"].values():
                possible &= _bitsandbytes.possible_back_ends(_bitsandbytes.unnested(state))
            self._saved_on = possible.pop() if len(possible) == 1 else None
        return super()._loaded_groups(checkpoint)

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        saved = _bitsandbytes.unnested(saved)
        moments = self._moments(group)
        if "step" not in saved or ("state2" in saved and "v" not in moments):
            raise ArgumentError(f"{where} is from another kind of optimizer")
        state = _checkpoint.restored_state(where, saved, parameter, dict.fromkeys(moments.values()))
        for moment, key in moments.items():
            if self._saved_on is None and not saved[key].is_contiguous():
                raise ArgumentError(
                    f"{where} has a '{key}' that is not contiguous, and bitsandbytes orders such a "
                    "moment differently on CPUs and on GPUs; say where that run was, with "
                    "load_state_dict(checkpoint, saved_on='cpu') or saved_on='cuda'"
                )
            ordered = _bitsandbytes.in_logical_order(saved[key], self._saved_on)
            state[key] = ordered.to(parameter.device, copy=True)
            if state[key].dtype == torch.uint8:
                state["absmax" + _NUMBERS[moment]] = _restored_scales(
                    where, saved, parameter, moment
                )
                state["qmap" + _NUMBERS[moment]] = self._own_levels(moment, parameter.device)
        return state


def _restored_scales(
    where: str, saved: State, parameter: torch.Tensor, moment: str
) -> torch.Tensor:
    scales, levels = (name + _NUMBERS[moment] for name in ("absmax", "qmap"))
    blocks = -(-parameter.numel() // BLOCK)
    if scales not in saved or saved[scales].shape != (blocks,):
        raise ArgumentError(
            f"{where} needs an '{scales}' of {blocks} scales, one for each {BLOCK} elements; "
            "bitsandbytes has had such blocks since version 0.44"
        )
    ours = _levels(moment, parameter.device)
    theirs = saved.get(levels, ours).to(ours)
    # bitsandbytes works its levels out in float32, so their last bits differ.
    if theirs.shape != ours.shape or not torch.allclose(theirs, ours, rtol=1e-6, atol=0):
        raise ArgumentError(f"{where} has a '{levels}' other than bitsandbytes' dynamic map")
    restored: torch.Tensor = saved[scales].to(parameter.device, torch.float32, copy=True)
    return restored


class Lion8bit(_EightBit):
    """bitsandbytes' Lion8bit, fused. A tensor smaller than `min_8bit_size` keeps float32 state.

    The keyword-only options are those of `AdamW`.
    """

    _kernel_name = "lion8bit"

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        args: None = None,
        min_8bit_size: float = 4096,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": 0.0, "weight_decay": weight_decay}
        options = {"args": args, "min_8bit_size": min_8bit_size, "is_paged": is_paged}
        options |= {"stochastic_rounding": stochastic_rounding, "seed": seed, "fused": fused}
        options["master_weights"] = master_weights
        super().__init__(params, defaults, options)

    def _moments(self, group: Group) -> dict[str, str]:
        return {"m": "state1"}


class AdamW8bit(_EightBit):
    """bitsandbytes' AdamW8bit, fused. A tensor smaller than `min_8bit_size` keeps float32 state.

    As there, `optim_bits` must be 32, and the state has 8. The keyword-only options are those of
    `AdamW`.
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
        min_8bit_size: float = 4096,
        is_paged: bool = False,
        *,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        self._require("optim_bits", optim_bits, "be 32", lambda x: x == 32)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"args": args, "min_8bit_size": min_8bit_size, "is_paged": is_paged}
        options |= {"stochastic_rounding": stochastic_rounding, "seed": seed, "fused": fused}
        options["master_weights"] = master_weights
        super().__init__(params, defaults, options | {"amsgrad": amsgrad})

    def _moments(self, group: Group) -> dict[str, str]:
        return {"m": "state1", "v": "state2"}

    def _scalars(self, group: Group) -> Arguments:
        return super()._scalars(group) | {"eps": group["eps"]}
