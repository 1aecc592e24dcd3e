"""Any rule of kiln.optim as a torch optimizer.

A checkpoint has src/optim/layout.hpp's names. Tensors are in each parameter's state. The scalars
that all parameters share are in the first group, as is `has_stepped`.
"""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import kiln
from kiln._errors import ArgumentError
from kiln.optim._rule import DTYPES, Input, Program, Rule, mask_value, require_rule
from kiln.torch import _checkpoint, _shards
from kiln.torch._base import Arguments, BaseOptimizer, scalar_on
from kiln.torch._checkpoint import Group, State
from kiln.torch._scalars import real

# The settings that a group may have its own value of, and torch's keys for them.
_GROUP_KEYS = {"learning_rate": "lr", "weight_decay": "weight_decay"}
_TORCH_SETTINGS = {"lr", "weight_decay", "betas", "eps", "momentum", "nesterov", "maximize"}
# A custom rule may name a hyper-parameter as any of these.
_OWN_KEYS = {"params", "param_names", "has_stepped", *_checkpoint.ADDED_KEYS}


def _dtype(name: str) -> torch.dtype | None:
    return getattr(torch, DTYPES[name]) if name else None


class Optimizer(BaseOptimizer):
    """Steps all of its groups with one rule, in one call that never waits for the GPU.

    Where the rule has a constant learning rate or weight decay, each group has it as `lr` or
    `weight_decay`, and may change it. `state_dtype` is for the state whose rule names none.
    `stochastic_rounding` rounds 16-bit stores up or down by noise that `seed` decides.
    """

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        require_rule(type(self).__name__, rule)
        self._rule = rule
        program = rule._program(
            gives_updates=False, is_sharded=False, is_stochastic=bool(stochastic_rounding)
        )
        # For each of a group's keys, the kernel's parameters that follow it.
        self._followers: dict[str, list[Input]] = {}
        defaults: Group = {}
        for setting, key in _GROUP_KEYS.items():
            inputs = [x for x in program.inputs if x.setting == setting and x.kind != "schedule"]
            if len(values := {x.value for x in inputs if x.kind == "member_number"}) == 1:
                # A tensor stays one, so that it can be changed between a graph's replays.
                tensors = (x for x in rule._given(setting) if isinstance(x, torch.Tensor))
                defaults[key] = next((x for x in tensors if x.item() in values), *values)
                self._followers[key] = [x for x in inputs if x.value in values]
        self._fixed = _TORCH_SETTINGS | {x.setting for x in program.inputs}
        self._fixed -= {*defaults, *_OWN_KEYS, *(entry.name for entry in program.state)}
        self._masks: dict[str, list[float]] = {}
        super().__init__(params, defaults, state_dtype, stochastic_rounding, seed)
        self.param_groups[0]["has_stepped"] = False
        self._mask_values(program)

    def __getstate__(self) -> dict[str, Any]:
        own = ("_rule", "_followers", "_fixed", "_masks")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._list_parameters()

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._require_not_negative(group, *self._followers)
        self._check_settings(group)

    def _check_settings(self, group: Group) -> None:
        """What every step checks. It never waits for a tensor's value."""
        for key in sorted(self._fixed.intersection(group)):
            raise self._refusal(
                f"a group cannot set '{key}'; give it to the rule. A group may set only 'lr' and "
                "'weight_decay', where the rule has one constant value for it"
            )
        for key in self._followers:
            if isinstance(group[key], torch.Tensor):
                continue
            self._require(key, group[key], "be finite", math.isfinite)
            # torch's schedulers may round a rate to just under 0.
            if key != "lr":
                self._require_not_negative(group, key)

    def add_param_group(self, param_group: Group) -> None:
        for key in ("stochastic_rounding", "seed"):
            shared = (self.param_groups or [self.defaults])[0][key]
            if param_group.setdefault(key, shared) != shared:
                raise self._refusal(f"a group cannot set '{key}'; all groups take one step")
        super().add_param_group(param_group)
        # There are no masks until the constructor has added all of its groups.
        if self._masks:
            try:
                self._mask_values(self._program())
            except ArgumentError:
                self.param_groups.pop()
                raise
        self._list_parameters()

    def _list_parameters(self) -> None:
        """With `state` empty, torch.distributed.checkpoint would take a step to fill it."""
        for parameter in self._parameters():
            self.state.setdefault(parameter, {})

    @property
    def step_was_skipped(self) -> bool:
        """Whether apply_if_finite or a GradScaler refused the last step. It waits for the GPU."""
        return super().step_was_skipped or bool(self.param_groups[0].get("skipped", False))

    def _shared(self) -> Group:
        """The group that holds the scalars. They start again if `state` has been cleared."""
        if not self.param_groups or "has_stepped" not in self.param_groups[0]:
            raise self._refusal(
                "its first group holds state that all groups share, and was removed or moved; "
                "put it back, or make a new optimizer"
            )
        if not self.state:
            self.param_groups[0]["has_stepped"] = False
        return self.param_groups[0]

    def _program(self, *, is_sharded: bool = False, group: Group | None = None) -> Program:
        is_stochastic = (group or self.param_groups[0])["stochastic_rounding"]
        return self._rule._program(
            gives_updates=False, is_sharded=is_sharded, is_stochastic=is_stochastic
        )

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _device(self) -> torch.device:
        return next((parameter.device for parameter in self._parameters()), torch.device("cpu"))

    def _mask_values(self, program: Program) -> dict[str, list[float]]:
        parameters = self._parameters()
        for name, kind, _, mask, _ in program.inputs:
            if kind != "mask" or len(self._masks.get(name, ())) == len(parameters):
                continue
            flags = mask(parameters) if callable(mask) else mask
            if not isinstance(flags, list | tuple) or len(flags) != len(parameters):
                raise self._refusal(
                    f"argument 'mask' must give a list of {len(parameters)} bools, one for each "
                    "parameter"
                )
            self._masks[name] = [mask_value(type(self).__name__, flag) for flag in flags]
        return self._masks

    def _start_state(self, program: Program) -> None:
        """Until the first step, the parameters may still be loaded, moved or cast."""
        shared = self.param_groups[0]
        is_fresh = not shared["has_stepped"]
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if is_fresh:
                    state.clear()
                if state or not (parameter.requires_grad or parameter.grad is not None):
                    continue
                self._check_first_step(parameter)
                for entry in program.state:
                    if not entry.is_scalar:
                        dtype = _dtype(entry.dtype) or group["state_dtype"]
                        start = state[entry.name] = torch.zeros_like(parameter, dtype=dtype)
                        if entry.starts_as_parameter:
                            start.copy_(parameter.detach())
        device = self._device()
        for entry in program.state:
            if entry.is_scalar and (is_fresh or entry.name not in shared):
                dtype = _dtype(entry.dtype)
                shared[entry.name] = torch.full((), entry.initial, dtype=dtype, device=device)

    def _state_lists(self, program: Program, parameters: list[torch.Tensor]) -> Arguments:
        shared, states = self.param_groups[0], self._states_of(parameters)
        device = parameters[0].device

        def scalar(name: str) -> Any:
            # Whoever moves a model and `state` to another device does not know of these.
            if shared[name].device != device:
                shared[name] = shared[name].to(device)
            return shared[name]

        def lists() -> Arguments:
            return {
                name: scalar(name) if is_scalar else [state[name] for state in states]
                for name, is_scalar, *_ in program.state
            }

        if shared["has_stepped"]:
            with contextlib.suppress(KeyError):
                return lists()
        self._start_state(program)
        return lists()

    def _inputs(self, program: Program, places: list[int], device: torch.device) -> Arguments:
        shared, masks = self.param_groups[0], self._mask_values(program)
        inputs: Arguments = {}
        for name, kind, setting, value, counter in program.inputs:
            if kind == "schedule":
                # A schedule that says `count += 1` must not advance the state.
                rate = value(shared[counter].clone())
                if not isinstance(rate, torch.Tensor) or rate.ndim != 0:
                    rate = real(type(self).__name__, setting, rate)
                # Unlike a copy from the host, a fill does not wait for the GPU.
                value = torch.empty((), dtype=torch.float32, device=device).fill_(rate)
            inputs[name] = [masks[name][i] for i in places] if kind == "mask" else value
        for key, followers in self._followers.items():
            values = [scalar_on(device, group[key]) for group in self.param_groups]
            own = values[0]
            if len(values) > 1:
                pairs = zip(values, self.param_groups, strict=True)
                spread = [value for value, group in pairs for _ in group["params"]]
                own = [spread[i] for i in places]
            # Schedule-free weighs its one average by a rate. One of 0 would hold it still.
            common = next((x for x in values if isinstance(x, torch.Tensor) or x > 0), 0.0)
            inputs |= {x.name: own if x.kind == "member_number" else common for x in followers}
        return inputs

    def _members(self, program: Program) -> tuple[list[int], Arguments]:
        """The parameters that take part in this step: their places, and `p` and `g`."""
        parameters = self._parameters()
        gradients = [parameter.grad for parameter in parameters]
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        if len(places) == len(parameters):
            return places, {"p": parameters, "g": gradients}
        if places and any(entry.is_accumulator for entry in program.state):
            # What the other calls of this round gave such a parameter must still arrive.
            for place, p in enumerate(parameters):
                if gradients[place] is None and p.requires_grad:
                    gradients[place] = torch.zeros_like(p)
                    places.append(place)
            places.sort()
        return places, {"p": [parameters[i] for i in places], "g": [gradients[i] for i in places]}

    def _update(self) -> None:
        shared, program = self._shared(), self._program()
        for group in self.param_groups:
            self._check_settings(group)
        places, call = self._members(program)
        if not places:
            return
        parameters = call["p"]
        device = parameters[0].device
        call |= self._state_lists(program, parameters) | self._inputs(program, places, device)
        call |= {name: scalar_on(device, value) for name, value in self._loss_scaling().items()}
        if shared["stochastic_rounding"]:
            call |= {"seed": shared["seed"], "tensor_id": places}
        if _shards.any_sharded(parameters):
            self._update_shards(call, device)
        else:
            program.stages[0].kernel(**call)
        shared["has_stepped"] = True
        if len(places) < len(self.state):
            self._clear_frozen(program)

    def _clear_frozen(self, program: Program) -> None:
        """A parameter that thaws in the middle of a round must not find an earlier round's sum."""
        for name in (entry.name for entry in program.state if entry.is_accumulator):
            for parameter, state in self.state.items():
                if name in state and parameter.grad is None and not parameter.requires_grad:
                    state[name].zero_()

    def _update_shards(self, call: Arguments, device: torch.device) -> None:
        program, parameters = self._program(is_sharded=True), call["p"]
        call = _shards.localized(call)
        if "seed" in call:
            call["offset"] = _shards.offsets(parameters)
        if program.sums:
            team = _shards.Team(type(self).__name__, parameters)
            shares = team.shares(parameters)
        for index, count in enumerate(program.sums):
            totals = torch.empty(count, dtype=torch.float32, device=device)
            call[f"totals{index + 1}"] = totals
            program.stages[index].kernel(**call, share=shares)
            team.add_up(totals)
        program.stages[-1].kernel(**call)

    @torch.no_grad()
    def _eval_params(self, params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        if all(entry.name != "schedule_free_z" for entry in self._program().state):
            raise self._refusal("only a rule with schedule_free has parameters for evaluation")
        shared, known = self._shared(), set(map(id, self._parameters()))
        copies = []
        for place, parameter in enumerate(params):
            if id(parameter) not in known:
                raise self._refusal(f"'params[{place}]' is not one of its parameters")
            copies.append(parameter.detach().clone())
            z = self.state[parameter].get("schedule_free_z")
            if z is not None and shared["has_stepped"]:
                z, b1 = (x.to(parameter.device) for x in (z, shared["schedule_free_b1"]))
                call = {"p": copies[-1], "z": z, "beta1": b1}
                kiln.kernel("schedule_free_swap")(**_shards.localized(call))
        return copies

    def state_dict(self) -> dict[str, Any]:
        """As torch's. Before the first step it shows the state as it would start."""
        if not self._shared()["has_stepped"]:
            self._start_state(self._program())
        return super().state_dict()

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        groups, saved = super()._loaded_groups(checkpoint), checkpoint["param_groups"]
        device = self._device()
        if "has_stepped" not in saved[0]:
            raise self._refusal("the checkpoint is from another kind of optimizer")
        has_tensors = not all(entry.is_scalar for entry in self._program().state)
        if has_tensors and saved[0]["has_stepped"] and not any(checkpoint["state"].values()):
            # torch unflattens only the names that the optimizer holds, and a new one holds none.
            raise self._refusal(
                "the checkpoint has no state for any parameter; another rule saved it, or it is "
                "flattened and get_optimizer_state_dict must be called before it is set"
            )
        scalars = {x.name: x.dtype for x in self._program(group=groups[0]).state if x.is_scalar}
        for name, dtype in scalars.items():
            if name not in saved[0]:
                raise self._refusal(f"the checkpoint has no '{name}'; another rule saved it")
            groups[0][name] = saved[0][name].to(device, _dtype(dtype), copy=True)
        for name in sorted({"skipped", *self._fixed}.intersection(saved[0]).difference(scalars)):
            raise self._refusal(f"the checkpoint also has '{name}'; another rule saved it")
        return groups

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        tensors = (entry for entry in self._program().state if not entry.is_scalar)
        dtypes = {entry.name: _dtype(entry.dtype) or group["state_dtype"] for entry in tensors}
        for name in sorted(saved.keys() - dtypes.keys()):
            raise ArgumentError(f"{where} also has '{name}'; another rule saved it")
        return _checkpoint.restored_state(where, saved, parameter, dtypes)
