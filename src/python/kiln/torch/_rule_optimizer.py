"""Any rule of kiln.optim as a torch optimizer.

A checkpoint has src/optim/layout.hpp's names. What each parameter has of its own is in its state.
The scalars that all share are in the first group, as are `has_stepped` and `train_mode`.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from kiln._errors import ArgumentError
from kiln.optim._members import Label, Labels, Member, is_dimension_numbers
from kiln.optim._rule import Program, Rule, Usage, mask_value, require_rule
from kiln.torch import _accumulation, _codes, _master, _rule_shards, _rule_state, _shards
from kiln.torch._base import Arguments, BaseOptimizer
from kiln.torch._checkpoint import Group, State
from kiln.torch._rule_groups import GroupSettings
from kiln.torch._scalars import real, scalar_on

_NARROW = {torch.bfloat16, torch.float16, *_codes.DTYPES}


class Optimizer(BaseOptimizer):
    """Steps all of its groups with one rule, in one call that never waits for the GPU.

    Each group has `lr`, `weight_decay`, and the rule's `betas` or `momentum`, and may change them.
    `state_dtype` is for the state whose rule names none, and int8 keeps moments in 8 bits.
    The other options are those of `AdamW`.
    """

    _state_dtypes = (*BaseOptimizer._state_dtypes, *_codes.DTYPES)

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        state_dtype: torch.dtype | None = None,
        stochastic_rounding: bool = False,
        seed: int = 0,
        fused: bool = False,
        master_weights: bool = False,
    ) -> None:
        require_rule(type(self).__name__, rule)
        self._rule = rule
        # Each parameter's value in each mask, and each of its labels.
        self._masks: dict[str, list[Any]] = {}
        self._study_rule()
        super().__init__(
            params,
            self._settings.defaults,
            state_dtype,
            stochastic_rounding,
            seed,
            fused,
            master_weights,
        )
        self.param_groups[0]["has_stepped"] = False
        self._complete_groups()
        self._lay_out(self._plain)

    def _study_rule(self) -> None:
        self._plain = self._rule._program(Usage(has_groups=True))
        self._settings = GroupSettings(type(self).__name__, self._rule, self._plain)
        self._layouts: dict[Usage, list[Member]] = {}
        self._needs_layouts = any(x.kind in ("extent", "choice") for x in self._plain.inputs)
        roles = {entry.role for entry in self._plain.state}
        self._accumulates, self._averages = "accumulator" in roles, "weights" in roles
        if self._accumulates:
            _accumulation.watch_for_ddp()

    def _complete_groups(self) -> None:
        for group in self.param_groups:
            group.update(self._settings.defaults | group)
        if self._averages:
            self.param_groups[0].setdefault("train_mode", True)

    def _complete_state(self) -> None:
        if self.param_groups[0].get("has_stepped"):
            _rule_state.complete(self._plain, self._parameters(), self.state)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_rule": self._rule, "_masks": self._masks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._list_parameters()
        self._layouts = {}
        # load_state_dict comes here too, with only the state and the groups.
        if "_rule" in state:
            self._study_rule()
            self.defaults = self._settings.defaults | self.defaults
            self._complete_groups()
            self._complete_state()

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._settings.check(group, is_new=True)
        try:
            for entry in self._plain.tensors:
                _rule_state.dtype_of(entry, torch.float32, group["state_dtype"])
        except ArgumentError as error:
            problem = str(error)
        else:
            return
        raise self._refusal(problem)

    def add_param_group(self, param_group: Group) -> None:
        for key in ("stochastic_rounding", "seed"):
            shared = (self.param_groups or [self.defaults])[0][key]
            if param_group.setdefault(key, shared) != shared:
                raise self._refusal(f"a group cannot set '{key}'; all groups take one step")
        super().add_param_group(param_group)
        self._layouts.clear()
        # There are no masks or labels until the constructor has added all of its groups.
        if known := dict(self._masks):
            try:
                self._lay_out(self._plain)
            except Exception:
                self.param_groups.pop()
                self._masks = known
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

    def train(self) -> None:
        """Moves the parameters back to where a schedule_free rule takes its gradients."""
        self._set_mode(to_train=True)

    def eval(self) -> None:
        """Moves the parameters to a schedule_free rule's average, to evaluate and to save."""
        self._set_mode(to_train=False)

    def _set_mode(self, *, to_train: bool) -> None:
        if self._averages and self._shared()["train_mode"] != to_train:
            for parameter in self._parameters():
                self._swap(parameter, self.state[parameter], to_train=to_train)
            self._shared()["train_mode"] = to_train

    @torch.no_grad()
    def _swap(self, weights: torch.Tensor, state: State, *, to_train: bool) -> None:
        shared = self._shared()
        if "schedule_free_z" in state and shared["has_stepped"]:
            b1 = shared["schedule_free_b1"].to(weights.device)
            _master.swap_average(weights, state, state["schedule_free_z"], b1, to_train=to_train)

    def _eval_params(self, params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        if not self._averages:
            raise self._refusal("only a rule with schedule_free has parameters for evaluation")
        parameters, known = list(params), set(map(id, self._parameters()))
        for place, parameter in enumerate(parameters):
            if id(parameter) not in known:
                raise self._refusal(f"'params[{place}]' is not one of its parameters")
        copies = [parameter.detach().clone() for parameter in parameters]
        if self._shared()["train_mode"]:
            for parameter, weights in zip(parameters, copies, strict=True):
                state = dict(self.state[parameter])
                if _master.KEY in state:
                    state[_master.KEY] = state[_master.KEY].clone()
                self._swap(weights, state, to_train=False)
        return copies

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

    def _usage(self, groups: list[Group]) -> Usage:
        """As far as the groups decide it."""
        return Usage(
            rounds_stochastically=groups[0]["stochastic_rounding"],
            has_groups=True,
            keeps_idle_state=self._settings.raises_momentum(groups),
            has_master_weights=any(group.get("master_weights") for group in groups),
            has_coded_state=any(group["state_dtype"] in _codes.DTYPES for group in groups),
        )

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _device(self) -> torch.device:
        return next((parameter.device for parameter in self._parameters()), torch.device("cpu"))

    def _mask_values(self) -> dict[str, list[Any]]:
        caller, parameters = type(self).__name__, self._parameters()
        for name, kind, _, given, *_ in self._plain.inputs:
            if kind not in ("mask", "labels") or len(self._masks.get(name, ())) == len(parameters):
                continue
            if kind == "labels":
                self._masks[name] = [given.label(caller, x) for x in self._labels(given)]
                continue
            flags = given(parameters) if callable(given) else given
            if not isinstance(flags, list | tuple) or len(flags) != len(parameters):
                raise self._refusal(
                    f"argument 'mask' must give a list of {len(parameters)} bools, one for each "
                    "parameter"
                )
            self._masks[name] = [mask_value(caller, flag) for flag in flags]
        return self._masks

    def _labels(self, labels: Labels) -> list[Any]:
        parameters = self._parameters()
        values = labels.given(parameters) if callable(labels.given) else labels.given
        if isinstance(values, str) or is_dimension_numbers(values):
            return [values] * len(parameters)
        if not isinstance(values, list | tuple) or len(values) != len(parameters):
            raise self._refusal(
                f"argument '{labels.argument}' must give a list of {len(parameters)}, one for each "
                "parameter"
            )
        return list(values)

    def _labels_at(self, place: int) -> dict[str, Label]:
        names = (x.name for x in self._plain.inputs if x.kind == "labels")
        return {name: self._masks[name][place] for name in names}

    def _lay_out(self, program: Program) -> list[Member]:
        """It refuses a parameter that the rule cannot take."""
        self._mask_values()
        pairs = [(p, group) for group in self.param_groups for p in group["params"]]
        return [
            _rule_state.lay_out(program, p, group, self._labels_at(place))
            for place, (p, group) in enumerate(pairs)
        ]

    def _layouts_at(self, usage: Usage, places: list[int]) -> list[Member]:
        if usage not in self._layouts:
            self._layouts[usage] = self._lay_out(self._rule._program(usage))
        layouts = self._layouts[usage]
        return [layouts[place] for place in places]

    def _start_state(self, usage: Usage) -> None:
        """Until the first step, the parameters may still be loaded, moved or cast."""
        shared, program = self.param_groups[0], self._rule._program(usage)
        is_fresh = not shared["has_stepped"]
        self._layouts.clear()
        members = iter(self._lay_out(program))
        for group in self.param_groups:
            for parameter, member in zip(group["params"], members, strict=False):
                state = self.state[parameter]
                if is_fresh:
                    state.clear()
                missing = [
                    entry
                    for entry in _rule_state.of_members(program)
                    if entry.name not in state
                    and (not entry.is_optional or entry.name in member.state)
                ]
                if missing and (state or parameter.requires_grad or parameter.grad is not None):
                    self._check_first_step(parameter)
                    for entry in missing:
                        state[entry.name] = _rule_state.start(
                            entry, parameter, member, None if is_fresh else shared
                        )
                if group.get("master_weights") and parameter.requires_grad:
                    self._masters([parameter], [state])
        tensors = [x for state in self.state.values() for x in state.values() if torch.is_tensor(x)]
        device = self._device()
        for entry in self._rule._program(_for_dtypes(usage, self._parameters(), [tensors])).state:
            if entry.shape == "scalar" and (is_fresh or entry.name not in shared):
                shared[entry.name] = _rule_state.scalar(entry, device)

    def _state_lists(
        self, usage: Usage, places: list[int], parameters: list[torch.Tensor]
    ) -> tuple[Usage, Arguments]:
        """The state as the kernel takes it, and the usage that its dtypes call for."""
        shared, states = self.param_groups[0], self._states_of(parameters)
        device, program = parameters[0].device, self._rule._program(usage)

        def lists() -> tuple[Usage, Arguments]:
            arguments: Arguments = {}
            for name, *_, is_optional in _rule_state.of_members(program):
                if is_optional:
                    pairs = zip(states, self._layouts_at(usage, places), strict=True)
                    arguments[name] = [own[name] if name in x.state else None for own, x in pairs]
                else:
                    arguments[name] = [state[name] for state in states]
            full = _for_dtypes(
                usage, parameters, [arguments.get(x.name, []) for x in program.tensors]
            )
            for entry in self._rule._program(full).state:
                if entry.shape == "scalar":
                    # Whoever moves or casts a model and `state` does not know of these.
                    value, dtype = shared[entry.name], _rule_state.TORCH_DTYPES[entry.dtype]
                    if value.device != device or value.dtype != dtype:
                        value = shared[entry.name] = value.to(device, dtype)
                    arguments[entry.name] = value
            return full, arguments

        if shared["has_stepped"]:
            with contextlib.suppress(KeyError):
                return lists()
        self._start_state(usage)
        return lists()

    def _inputs(self, usage: Usage, places: list[int], device: torch.device) -> Arguments:
        shared, masks = self.param_groups[0], self._mask_values()
        inputs: Arguments = {}
        layouts = self._layouts_at(usage, places) if self._needs_layouts else []
        for name, kind, setting, value, counter, *_ in self._plain.inputs:
            if kind == "labels":
                continue
            if kind in ("extent", "choice"):
                value = [member.argument(name) for member in layouts]
            if kind == "schedule":
                # A schedule that says `count += 1` must not advance the state.
                rate = value(shared[counter].clone())
                if not isinstance(rate, torch.Tensor) or rate.ndim != 0:
                    rate = real(type(self).__name__, setting, rate)
                # Unlike a copy from the host, a fill does not wait for the GPU.
                value = torch.empty((), dtype=_rule_state.element(usage), device=device).fill_(rate)
            inputs[name] = [masks[name][i] for i in places] if kind == "mask" else value
        return inputs | self._settings.arguments(self.param_groups, places, device)

    def _members(self) -> tuple[list[int], Arguments]:
        """The parameters that the kernel is given: their places, and `p`, `g` and `absent`."""
        parameters = self._parameters()
        gradients = [parameter.grad for parameter in parameters]
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        if len(places) == len(parameters):
            return places, {"p": parameters, "g": gradients}
        if not (self._accumulates and (self._is_held_back(parameters) or places)):
            return places, {
                "p": [parameters[i] for i in places],
                "g": [gradients[i] for i in places],
            }
        # Only the device knows which of the others had a gradient earlier in this round.
        places = [
            place
            for place, p in enumerate(parameters)
            if p.grad is not None or p.requires_grad or self.state[p]
        ]
        members = [parameters[i] for i in places]
        call = {
            "p": members,
            "g": [torch.empty_like(p) if p.grad is None else p.grad for p in members],
        }
        absent = [p.grad is None for p in members]
        return places, call | {"absent": absent} if any(absent) else call

    def _is_held_back(self, parameters: list[torch.Tensor]) -> bool:
        """Whether FSDP2 keeps this call's gradients, to hand over their sum in a later one.

        A mean or a sum over the round is then still right, and nothing else is.
        """
        shards = [p for p in parameters if _shards.is_sharded(p) and p.requires_grad]
        if not shards or any(p.grad is not None for p in shards):
            return False
        shared, length = self.param_groups[0], self._rule._settings.get("every_k_schedule")
        if not isinstance(length, int | float):
            problem = "MultiSteps must be the outermost rule, with a constant number of calls"
        elif (int(shared["multi_steps_mini_step"]) if shared["has_stepped"] else 0) + 1 >= length:
            problem = (
                "this call would end a round of MultiSteps; turn it on for a round's last call"
            )
        else:
            return True
        raise self._refusal(
            f"no sharded parameter has a gradient. With FSDP2's gradient sync off, {problem}"
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_eagerly(self) -> None:
        if self._accumulates:
            _accumulation.reduce_unsynced(
                type(self).__name__,
                [group["params"] for group in self.param_groups],
                is_scaled=self._scaling.awaits_step or hasattr(self, "found_inf"),
            )
        super()._update_eagerly()

    def _update(self) -> None:
        shared = self._shared()
        if self._averages and not shared["train_mode"]:
            raise self._refusal("it is in eval mode; call its train() before step()")
        for group in self.param_groups:
            self._settings.check(group, is_new=False)
        places, call = self._members()
        if not places:
            return
        parameters = call["p"]
        device = parameters[0].device
        usage, state = self._state_lists(self._usage(self.param_groups), places, parameters)
        call |= state | self._inputs(usage, places, device)
        call |= {name: scalar_on(device, value) for name, value in self._loss_scaling().items()}
        call |= self._noise(shared, places)
        if usage.has_master_weights:
            call["master"] = self._masters_at(places, parameters)
        left_out = [] if len(places) == len(self.state) else self._states_left_out(parameters)
        with _rule_state.counting_missed_steps(self._plain, shared, left_out):
            if _shards.any_sharded(parameters):
                usage = usage._replace(is_sharded=True)
                program, layouts = self._rule._program(usage), self._layouts_at(usage, places)
                _rule_shards.step(type(self).__name__, program, usage, layouts, call)
            else:
                self._rule._program(usage).stages[0].kernel(**call)
        shared["has_stepped"] = True

    def _masters_at(self, places: list[int], members: list[torch.Tensor]) -> list[Any]:
        if all(group.get("master_weights") for group in self.param_groups):
            return self._masters(members, self._states_of(members))
        asks = [group.get("master_weights") for group in self.param_groups for _ in group["params"]]
        return [
            self._masters([p], [self.state[p]])[0] if asks[place] else None
            for place, p in zip(places, members, strict=True)
        ]

    def _states_left_out(self, members: list[torch.Tensor]) -> list[State]:
        given = set(map(id, members))
        return [state for p, state in self.state.items() if state and id(p) not in given]

    def state_dict(self) -> dict[str, Any]:
        """As torch's, with 8-bit moments in bfloat16. A new one shows how the state would start."""
        if not self._shared()["has_stepped"]:
            self._start_state(self._usage(self.param_groups))
        checkpoint = super().state_dict()
        if self._usage(self.param_groups).has_coded_state:
            states = checkpoint["state"]
            checkpoint["state"] = {key: _rule_state.saved_form(own) for key, own in states.items()}
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._complete_state()

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        groups, saved = super()._loaded_groups(checkpoint), checkpoint["param_groups"]
        if "has_stepped" not in saved[0]:
            raise self._refusal("the checkpoint is from another kind of optimizer")
        if (
            self._plain.tensors
            and saved[0]["has_stepped"]
            and not any(checkpoint["state"].values())
        ):
            # torch unflattens only the names that the optimizer holds, and a new one holds none.
            raise self._refusal(
                "the checkpoint has no state for any parameter; another rule saved it, or it is "
                "flattened and get_optimizer_state_dict must be called before it is set"
            )
        groups = [self._settings.loaded(*pair) for pair in zip(groups, saved, strict=True)]
        for group in groups:
            if group["state_dtype"] == torch.float16 and any(
                entry.role == "squares" for entry in self._plain.state
            ):
                group["state_dtype"] = None
        if self._averages:
            groups[0]["train_mode"] = saved[0].get("train_mode", True)
        self._load_scalars(groups, saved[0])
        return groups

    def _load_scalars(self, groups: list[Group], saved: Group) -> None:
        program = self._rule._program(self._usage(groups)._replace(has_narrow_state=True))
        scalars = {entry.name: entry for entry in program.state if entry.shape == "scalar"}
        for name, entry in scalars.items():
            if name in saved:
                groups[0][name] = saved[name].to(self._device(), copy=True)
            elif entry.role == "noise_count":
                groups[0].pop(name, None)
            else:
                raise self._refusal(f"the checkpoint has no '{name}'; another rule saved it")
        foreign = {"skipped", *self._settings.fixed}
        for name in sorted(foreign.intersection(saved).difference(scalars)):
            raise self._refusal(f"the checkpoint also has '{name}'; another rule saved it")

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        usage = Usage(has_groups=True, keeps_idle_state=True, has_coded_state=True)
        labels: dict[str, Label] = {}
        if self._mask_values():
            labels = self._labels_at([*map(id, self._parameters())].index(id(parameter)))
        fullest = self._rule._program(usage)
        needed, known = (
            _rule_state.lay_out(x, parameter, group, labels) for x in (self._plain, fullest)
        )
        return _rule_state.restored(where, saved, parameter, group, needed, (fullest, known))


def _for_dtypes(usage: Usage, parameters: list[torch.Tensor], state: list[list[Any]]) -> Usage:
    dtypes = {tensor.dtype for tensors in state for tensor in tensors if tensor is not None}
    is_wide = torch.float64 in dtypes or torch.float64 in {p.dtype for p in parameters}
    return usage._replace(is_wide=is_wide, has_narrow_state=not dtypes.isdisjoint(_NARROW))
