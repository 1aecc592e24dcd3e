"""What all of Kiln's optimizers share: options, refusals, loss scaling and checkpoints."""

import abc
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from kiln._errors import ArgumentError
from kiln.torch import _checkpoint, _master
from kiln.torch._checkpoint import Group, State
from kiln.torch._loss_scaling import LossScaling, unscale_gradients
from kiln.torch._scalars import integer, real

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

Arguments = dict[str, Any]


class BaseOptimizer(torch.optim.Optimizer, abc.ABC):
    _state_dtypes: ClassVar[tuple[torch.dtype, ...]] = _DTYPES

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        state_dtype: torch.dtype | None,
        stochastic_rounding: bool,
        seed: int,
        fused: bool | None = None,
        master_weights: bool = False,
    ) -> None:
        self._scaling = LossScaling(is_fused=bool(fused))
        options = {
            "kiln_version": _checkpoint.VERSION,
            "state_dtype": state_dtype,
            "stochastic_rounding": bool(stochastic_rounding),
            "seed": integer(type(self).__name__, "seed", seed),
        }
        if master_weights:
            options["master_weights"] = True
        super().__init__(params, defaults | options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_scaling": LossScaling(self._scaling.is_fused)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_scaling", LossScaling(bool(self.defaults.get("fused"))))

    @property
    def _step_supports_amp_scaling(self) -> bool:
        return self._scaling.answer_scaler()

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, is_fused: bool) -> None:
        self._scaling.is_fused = is_fused

    @abc.abstractmethod
    def _update(self) -> None:
        """Takes the step, with gradients disabled."""

    @abc.abstractmethod
    def _restored(self, where: str, saved: State, parameter: torch.Tensor, group: Group) -> State:
        """A copy of a checkpoint's state for one parameter. `where` begins a refusal."""

    def _check_group(self, group: Group) -> None:
        if group["state_dtype"] not in (None, *self._state_dtypes):
            *names, last = (str(dtype).removeprefix("torch.") for dtype in self._state_dtypes)
            raise self._refusal(
                f"argument 'state_dtype' must be None, {', '.join(names)} or {last}, "
                f"but got {group['state_dtype']!r}"
            )
        if not 0 <= group["seed"] < 2**64:
            raise self._refusal(f"argument 'seed' must lie in [0, 2^64), but got {group['seed']}")

    def _check_loaded_group(self, group: Group) -> None:
        # torch's schedulers may leave a rate just under 0.
        if "lr" in group:
            group = group | {"lr": abs(real(type(self).__name__, "lr", group["lr"]))}
        self._check_group(group)

    def _check_first_step(self, parameter: torch.Tensor) -> None:
        if parameter.dtype not in _DTYPES:
            raise self._refusal(
                f"a parameter is {parameter.dtype}, but must be float64, float32, bfloat16 or "
                "float16"
            )
        if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
            raise self._refusal(
                "a parameter's first step cannot be captured, since every replay would zero its "
                "state again; take one step before the capture"
            )

    def _require(self, name: str, value: object, rule: str, holds: Callable[[float], bool]) -> None:
        number = real(type(self).__name__, name, value)
        if not holds(number):
            raise self._refusal(f"argument '{name}' must {rule}, but got {number}")

    def _require_not_negative(self, group: Group, *names: str) -> None:
        for name in names:
            self._require(name, group[name], "be 0 or more", lambda x: x >= 0)

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{type(self).__name__}: {problem}")

    def _loss_scaling(self) -> Arguments:
        return {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}

    def _noise(self, group: Group, tensor_ids: Iterable[int]) -> Arguments:
        if not group["stochastic_rounding"]:
            return {}
        return {"seed": group["seed"], "tensor_id": list(tensor_ids)}

    def _masters(
        self, parameters: list[torch.Tensor], states: list[State]
    ) -> list[torch.Tensor | None]:
        """As the kernels take them, for parameters whose groups ask for master weights."""
        masters = [state.get(_master.KEY) for state in states]
        if _master.are_current(parameters, masters):
            return masters
        for parameter, state in zip(parameters, states, strict=True):
            if _master.is_missing(parameter, state):
                self._check_first_step(parameter)
                state[_master.KEY] = _master.start(parameter)
        return list(map(_master.of, parameters, states))

    @torch.no_grad()
    def master_weights(self) -> list[torch.Tensor]:
        """A copy of each parameter in float32 or wider, with all the bits of its master."""
        parameters = (p for group in self.param_groups for p in group["params"])
        return [_master.read(p, self.state.get(p, {})) for p in parameters]

    def _states_of(self, parameters: list[torch.Tensor]) -> list[State]:
        known = self.state
        # A tensor's hash is a Python function, and state is mostly in the parameters' order.
        if len(known) == len(parameters) and all(map(operator.is_, known, parameters)):
            return list(known.values())
        return [known[parameter] for parameter in parameters]

    def add_param_group(self, param_group: Group) -> None:
        self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    @property
    def step_was_skipped(self) -> bool:
        """Whether a GradScaler found an inf or a NaN in the last step. It waits for the GPU."""
        return self._scaling.was_skipped()

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient, or raises and updates none."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_eagerly()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_eagerly(self) -> None:
        self._scaling.record_step(getattr(self, "found_inf", None))
        with torch.no_grad():
            self._update()
            # The update unscales as it reads, so a refused step leaves the gradients as they were.
            if (scale := getattr(self, "grad_scale", None)) is not None:
                unscale_gradients(
                    [p for group in self.param_groups for p in group["params"]], scale
                )

    def _loaded_groups(self, checkpoint: dict[str, Any]) -> list[Group]:
        saved = checkpoint["param_groups"]
        return _checkpoint.completed_groups(type(self).__name__, saved, self.param_groups)

    def _with_master(
        self, where: str, saved: State, parameter: torch.Tensor, group: Group
    ) -> State:
        rest = {name: x for name, x in saved.items() if name != _master.KEY}
        state = self._restored(where, rest, parameter, group) if rest else {}
        kept = _master.of(parameter, saved)
        if kept is not None and group.get("master_weights"):
            state[_master.KEY] = _checkpoint.restored_tensor(
                f"{where} has a 'master'", kept, parameter, kept.dtype
            )
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but state takes `state_dtype`, or else keeps its own, widened if float16."""
        restored: dict[torch.Tensor, State] = {}

        def take_state(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups = self._loaded_groups(checkpoint)
            rest = dict(checkpoint["state"])
            for group, current in zip(groups, self.param_groups, strict=True):
                self._check_loaded_group(group)
                for key, parameter in zip(group["params"], current["params"], strict=True):
                    if saved := rest.pop(key, None):
                        where = f"{type(self).__name__}: the checkpoint's state for parameter {key}"
                        restored[parameter] = self._with_master(where, saved, parameter, group)
            return checkpoint | {"param_groups": groups, "state": rest}

        # The user's own hooks run before the first of these and after the second.
        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(restored), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
