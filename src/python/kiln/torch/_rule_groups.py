"""A rule's settings as the entries of torch's parameter groups, which schedulers change.

src/optim/groups.cpp decides which settings follow which entry. One that scales its settings, as
`lr` does a schedule, has beside it the value that leaves them as they are, in `lr_unit`.
"""

import math
from typing import Any

import torch

from kiln._errors import ArgumentError
from kiln.optim._rule import Input, Program, Rule
from kiln.torch import _checkpoint
from kiln.torch._checkpoint import Group
from kiln.torch._scalars import real, scalar_on

_TORCH_SETTINGS = {"betas", "eps", "momentum", "nesterov", "maximize"}
# A custom rule may name a hyper-parameter as any of these.
_OWN_KEYS = {"params", "param_names", "has_stepped", "train_mode", *_checkpoint.ADDED_KEYS}
_BETAS = {"betas[0]": 0, "betas[1]": 1}


def _entry(group: Group, key: str) -> Any:
    return group["betas"][_BETAS[key]] if key in _BETAS else group[key]


def _of_members(values: list[Any], groups: list[Group], places: list[int]) -> Any:
    if len(values) == 1:
        return values[0]
    spread = [value for value, group in zip(values, groups, strict=True) for _ in group["params"]]
    return [spread[i] for i in places]


class GroupSettings:
    def __init__(self, caller: str, rule: Rule, program: Program) -> None:
        self._caller, self._initial = caller, program.group
        self._followers = {
            key: [x for x in program.inputs if x.group_key == key] for key in program.group
        }
        values: Group = dict(program.group)
        for key, followers in self._followers.items():
            if followers and followers[0].is_scale:
                values[f"{key}_unit"] = values[key]
            elif followers:
                # A tensor stays one, so that it can be changed between a graph's replays.
                tensors = filter(torch.is_tensor, rule._given(followers[0].setting))
                values[key] = next((x for x in tensors if x.item() == values[key]), values[key])
        if "betas[0]" in values:
            values["betas"] = tuple(values.pop(key) for key in _BETAS)
        self.defaults = values
        taken = {"", *program.group, *values, *_OWN_KEYS, *(entry.name for entry in program.state)}
        # The inputs of the settings that a group has only if it sets them.
        self._optional: dict[str, list[Input]] = {}
        for x in program.inputs:
            if x.group_key not in taken:
                self._optional.setdefault(x.group_key, []).append(x)
        self.fixed = _TORCH_SETTINGS | {x.setting for x in program.inputs}
        self.fixed -= {*taken, *self._optional}

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self._caller}: {problem}")

    def check(self, group: Group, *, is_new: bool) -> None:
        """Only for a new group does it wait for a tensor's value."""
        for key in sorted(self.fixed.intersection(group)):
            own = ", ".join(
                f"'{name}'"
                for name in (*self.defaults, *self._optional)
                if not name.endswith("_unit")
            )
            raise self._refusal(
                f"a group cannot set '{key}'; give it to the rule. With this rule a group may set "
                f"only {own}"
            )
        if "betas" in self.defaults and not (
            hasattr(group["betas"], "__len__") and len(group["betas"]) == 2
        ):
            raise self._refusal(f"argument 'betas' must be a pair, but got {group['betas']!r}")
        for key in (*self._followers, *self._optional.keys() & group.keys()):
            value = _entry(group, key)
            if is_new or not isinstance(value, torch.Tensor):
                self._check_value(key, real(self._caller, key, value), is_new=is_new)

    def _check_value(self, key: str, value: float, *, is_new: bool) -> None:
        ranges = [x.range for x in self._followers.get(key) or self._optional.get(key, [])]
        ranges = ranges or [("be 0, since the rule has no such setting", 0, 0)]
        # As in torch, unless the rule's own is negative. A scheduler may round a rate to under 0.
        if self._initial.get(key, 0) >= 0 and (key == "weight_decay" or (key == "lr" and is_new)):
            ranges.append(("be 0 or more", 0, math.inf))
        for wording, lowest, highest in ranges:
            if not lowest <= value <= highest:
                raise self._refusal(f"argument '{key}' must {wording}, but got {value}")

    def raises_momentum(self, groups: list[Group]) -> bool:
        """Whether a group needs the state that the rule's momentum of 0 does without."""
        keys = [key for key in ("momentum", "betas[0]") if self._initial.get(key) == 0]
        values = (_entry(group, key) for key in keys for group in groups)
        return any(isinstance(value, torch.Tensor) or value != 0 for value in values)

    def loaded(self, group: Group, saved: Group) -> Group:
        """Mends `group`, which is `saved` with the current values of the keys that it lacks."""
        for key in ("lr", "weight_decay"):
            unit = f"{key}_unit"
            if unit in self.defaults and key in saved and unit not in saved:
                raise self._refusal(f"the checkpoint also has '{key}'; another rule saved it")
            if unit in saved and unit not in self.defaults:
                # It scaled a schedule, where this rule has a constant.
                group[key] = self._initial[key] * saved[key] / group.pop(unit)
        return group

    def arguments(self, groups: list[Group], places: list[int], device: torch.device) -> Group:
        """The kernel's, for the parameters at `places`."""
        arguments: Group = {}
        for key, followers in self._followers.items():
            if not followers:
                continue
            values = [scalar_on(device, _entry(group, key)) for group in groups]
            if followers[0].is_scale:
                values = [x / group[f"{key}_unit"] for x, group in zip(values, groups, strict=True)]
            own = _of_members(values, groups, places)
            for x in followers:
                arguments[x.name] = own if x.kind == "member_number" else self._common(x, values)
        for key, inputs in self._optional.items():
            for x in inputs if any(key in group for group in groups) else ():
                values = [scalar_on(device, group.get(key, x.value)) for group in groups]
                arguments[x.name] = _of_members(values, groups, places)
        return arguments

    def _common(self, follower: Input, values: list[Any]) -> Any:
        """For schedule-free, which keeps one average."""
        if follower.group_key == "lr":
            # A rate of 0 would hold the average still.
            return next((x for x in values if isinstance(x, torch.Tensor) or x != 0), 0.0)
        if len({id(x) if isinstance(x, torch.Tensor) else x for x in values}) > 1:
            raise self._refusal(
                f"all groups must have one '{follower.group_key}', which is schedule_free's b1"
            )
        return values[0]
