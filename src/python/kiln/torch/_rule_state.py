"""The tensors of a rule's state: how they start, and how a checkpoint's come back."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from kiln._errors import ArgumentError
from kiln.optim._rule import DTYPES, Program
from kiln.optim._rule import State as Entry
from kiln.torch import _checkpoint
from kiln.torch._checkpoint import Group, State

TORCH_DTYPES: dict[str, torch.dtype] = {ours: getattr(torch, name) for ours, name in DTYPES.items()}
_NAMES = {None: ""} | {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_of(entry: Entry, parameter: torch.dtype, option: torch.dtype | None) -> torch.dtype:
    return TORCH_DTYPES[entry.dtype_for(_NAMES.get(parameter, ""), _NAMES[option])]


def of_members(program: Program) -> list[Entry]:
    """What each parameter has of its own, but for a master, which is as in any optimizer."""
    return [x for x in program.state if x.shape != "scalar" and x.role != "master"]


def scalar(entry: Entry, device: torch.device) -> torch.Tensor:
    return torch.full((), entry.initial, dtype=TORCH_DTYPES[entry.dtype], device=device)


def start(
    entry: Entry, parameter: torch.Tensor, option: torch.dtype | None, running: Group | None
) -> torch.Tensor:
    """One parameter's own. `running` has the shared scalars, if it joins a run that has begun."""
    if entry.shape == "tensor":
        tensor = torch.zeros_like(parameter, dtype=dtype_of(entry, parameter.dtype, option))
        return tensor.copy_(parameter.detach()) if entry.role == "weights" else tensor
    value = scalar(entry, parameter.device)
    if running is None:
        return value
    return value.copy_(running[entry.counter]) if entry.role == "missed_steps" else value.fill_(1)


def complete(
    program: Program, parameters: list[torch.Tensor], states: Mapping[torch.Tensor, State]
) -> None:
    """Where a checkpoint does not say otherwise, a parameter has taken part in every step."""
    has_any = any(states.values())
    for parameter in parameters:
        state = states[parameter]
        if state or (parameter.requires_grad and not has_any and not program.tensors):
            for entry in program.state:
                if entry.shape == "member_scalar" and entry.name not in state:
                    state[entry.name] = scalar(entry, parameter.device)


@contextlib.contextmanager
def counting_missed_steps(program: Program, shared: Group, left_out: list[State]) -> Iterator[None]:
    """Around a call. Only the device knows whether a rule has taken a step in it."""
    entries = [x for x in program.state if x.role == "missed_steps"] if left_out else []
    counts = [shared[entry.counter].clone() for entry in entries]
    yield
    for entry, before in zip(entries, counts, strict=True):
        taken = shared[entry.counter] - before
        missed = [state[entry.name] for state in left_out if entry.name in state]
        for device in {tensor.device for tensor in missed}:
            torch._foreach_add_([x for x in missed if x.device == device], taken.to(device))


def restored(
    where: str, saved: State, parameter: torch.Tensor, group: Group, needed: Program, known: Program
) -> State:
    """`known` also has the state that a momentum of 0 leaves idle."""
    entries = {entry.name: entry for entry in known.state if entry.shape != "scalar"}
    for name in sorted(saved.keys() - entries.keys()):
        raise ArgumentError(f"{where} also has '{name}'; another rule saved it")
    names = {*saved, *(entry.name for entry in needed.tensors)}
    option = group["state_dtype"]
    dtypes = {
        entry.name: dtype_of(entry, parameter.dtype, option) if entry.dtype or option else None
        for entry in known.tensors
        if entry.name in names
    }
    state = _checkpoint.restored_state(where, saved, parameter, dtypes)
    for name in saved.keys() - dtypes.keys():
        state[name] = scalar(entries[name], parameter.device).copy_(saved[name])
    return state
