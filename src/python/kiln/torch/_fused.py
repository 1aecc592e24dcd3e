"""What the drop-ins share: a step is one list call of one kernel for each group and device."""

import abc
import contextlib
from collections.abc import Callable
from types import NoneType
from typing import Any, ClassVar

import torch

import kiln
from kiln.torch import _checkpoint, _shards
from kiln.torch._base import Arguments, BaseOptimizer
from kiln.torch._checkpoint import Group, State
from kiln.torch._counter import saved_count
from kiln.torch._scalars import scalar_on

# What shards leave to do once a step's calls have run, and so have refused what they would.
Later = list[Callable[[], None]]


def _by_device(parameters: list[torch.Tensor]) -> dict[torch.device, Arguments]:
    """The parameters that have a gradient, with it and with their places in the list."""
    gradients = [parameter.grad for parameter in parameters]
    # A device's index is quicker to read than the device, and tells apart all that Kiln runs on.
    indices = set(map(torch.Tensor.get_device, parameters))
    if len(indices) == 1 and NoneType not in map(type, gradients):
        places = range(len(parameters))
        return {parameters[0].device: {"p": parameters, "g": gradients, "places": places}}
    members: dict[torch.device, list[int]] = {}
    for place, gradient in enumerate(gradients):
        if gradient is not None:
            members.setdefault(parameters[place].device, []).append(place)
    return {
        device: {"p": [parameters[i] for i in own], "g": [gradients[i] for i in own], "places": own}
        for device, own in members.items()
    }


class FusedOptimizer(BaseOptimizer):
    _kernel_name: ClassVar[str]

    @abc.abstractmethod
    def _moments(self, group: Group) -> dict[str, str]:
        """For each of the kernel's state parameters, its key in a parameter's state."""

    @abc.abstractmethod
    def _counts_steps(self, group: Group) -> bool: ...

    @abc.abstractmethod
    def _scalars(self, group: Group) -> Arguments:
        """The kernel's hyper-parameters, but for the betas."""

    def _check_betas(self, group: Group) -> None:
        if not hasattr(group["betas"], "__len__") or len(group["betas"]) != 2:
            raise self._refusal(f"argument 'betas' must be a pair, but got {group['betas']!r}")

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        self._check_betas(group)
        if self._is_too_narrow(group):
            raise self._refusal(
                "argument 'state_dtype' cannot be float16, in which small squares of gradients "
                "vanish; use bfloat16 or float32"
            )

    def _is_too_narrow(self, group: Group) -> bool:
        return group["state_dtype"] == torch.float16 and "v" in self._moments(group)

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        groups = super()._loaded_groups(checkpoint)
        return [x | {"state_dtype": None} if self._is_too_narrow(x) else x for x in groups]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled optimizer's float16 state is widened, as a checkpoint's is."""
        super().__setstate__(state)
        for group in self.param_groups:
            if self._is_too_narrow(group):
                group["state_dtype"] = None
            if group["state_dtype"] is not None:
                continue
            for own in (self.state.get(parameter, {}) for parameter in group["params"]):
                for key in own.keys() & self._moments(group).values():
                    own[key] = own[key].to(_checkpoint.default_state_dtype(own[key].dtype))

    def state_dict(self) -> dict[str, Any]:
        checkpoint = super().state_dict()
        for key, state in checkpoint["state"].items():
            if "step" in state:
                checkpoint["state"][key] = state | {"step": saved_count(state["step"])}
        return checkpoint

    def _update(self) -> None:
        kernel = kiln.kernel(self._kernel_name)
        calls: list[Arguments] = []
        later: Later = []
        first_id = 0
        for group in self.param_groups:
            calls += self._calls(group, first_id, later)
            first_id += len(group["params"])
        kernel._call_each(*calls)
        for work in later:
            work()

    def _calls(self, group: Group, first_id: int, later: Later) -> list[Arguments]:
        scalars = self._scalars(group) | self._loss_scaling()
        if "betas" in self.defaults:
            scalars["beta1"], scalars["beta2"] = group["betas"]
        calls = []
        for device, tensors in _by_device(group["params"]).items():
            places, parameters = tensors.pop("places"), tensors["p"]
            call = {name: scalar_on(device, value) for name, value in scalars.items()}
            states = self._states_of(parameters)
            call |= tensors | self._state_lists(group, parameters, states)
            call |= self._noise(group, (first_id + i for i in places))
            if group.get("master_weights"):
                call["master"] = self._masters(parameters, states)
            if _shards.any_sharded(parameters):
                call = self._on_shards(group, call, later)
            calls.append(call)
        return calls

    def _on_shards(self, group: Group, call: Arguments, later: Later) -> Arguments:
        """The call that this rank makes in place of one with DTensors."""
        local = _shards.localized(call)
        moments = (x for name in self._moments(group) for x in local[name])
        if group["stochastic_rounding"] or any(x.element_size() == 2 for x in moments):
            local["offset"] = _shards.offsets(call["p"])
        return local

    def _state_lists(
        self, group: Group, parameters: list[torch.Tensor], states: list[State]
    ) -> Arguments:
        keys = self._moments(group) | ({"counter": "step"} if self._counts_steps(group) else {})

        def lists() -> Arguments:
            return {name: [state[key] for state in states] for name, key in keys.items()}

        # Only a parameter's first step finds a key missing.
        with contextlib.suppress(KeyError):
            return lists()
        for parameter, state in zip(parameters, states, strict=True):
            if any(key not in state for key in keys.values()):
                self._check_first_step(parameter)
                self._start_state(group, parameter, state)
        return lists()

    def _start_state(self, group: Group, parameter: torch.Tensor, state: State) -> None:
        dtype = group["state_dtype"] or _checkpoint.default_state_dtype(parameter.dtype)
        for key in self._moments(group).values():
            if key not in state:
                state[key] = torch.zeros_like(parameter, dtype=dtype)
        if self._counts_steps(group) and "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)

    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        dtypes = dict.fromkeys(self._moments(group).values(), group["state_dtype"])
        return _checkpoint.restored_state(where, saved, parameter, dtypes)
