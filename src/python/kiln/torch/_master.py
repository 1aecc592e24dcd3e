"""Master weights. A parameter's state holds what it lacks of its master; see _step.kiln."""

import torch

import kiln
from kiln._master import reader
from kiln.torch import _shards
from kiln.torch._checkpoint import State

KEY = "master"
_KEPT = {torch.bfloat16: torch.int16, torch.float16: torch.float32}


def of(parameter: torch.Tensor, state: State) -> torch.Tensor | None:
    """None also if the parameter has been cast since, or torch's own optimizer cast its state."""
    kept = state.get(KEY)
    return kept if kept is not None and kept.dtype == _KEPT.get(parameter.dtype) else None


def are_current(parameters: list[torch.Tensor], masters: list[torch.Tensor | None]) -> bool:
    """Whether `of` would give each of them, and none is missing. Every step asks."""
    dtypes = [None if kept is None else kept.dtype for kept in masters]
    return dtypes == [_KEPT.get(parameter.dtype) for parameter in parameters]


def is_missing(parameter: torch.Tensor, state: State) -> bool:
    return parameter.dtype in _KEPT and of(parameter, state) is None


def start(parameter: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(parameter, dtype=_KEPT[parameter.dtype])


def read(parameter: torch.Tensor, state: State) -> torch.Tensor:
    kept = of(parameter, state)
    if kept is None:
        return parameter.to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
    masters = torch.empty_like(parameter, dtype=torch.float32)
    call = {"p": parameter, "masters": masters, KEY: kept.to(parameter.device)}
    reader()(**_shards.localized(call))
    return masters


def swap_average(
    parameter: torch.Tensor, state: State, z: torch.Tensor, b1: object, *, to_train: bool
) -> None:
    """Moves schedule-free weights to where they are trained, or to where they are evaluated."""
    # A trainer may have moved the model, and left the optimizer's state behind.
    kept = of(parameter, state)
    beside = None if kept is None else kept.to(parameter.device)
    call = {"p": parameter, "z": z.to(parameter.device), "beta1": b1, KEY: beside}
    kiln.kernel("schedule_free_swap")(**_shards.localized(call), to_train=to_train)
    if kept is not None and beside is not None and beside is not kept:
        kept.copy_(beside)
