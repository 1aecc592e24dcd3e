"""The tensors of a rule's state: how they start, and how a checkpoint's come back."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from kiln._errors import ArgumentError
from kiln.optim._members import Label, Member
from kiln.optim._rule import DTYPES, Program, Usage
from kiln.optim._rule import State as Entry
from kiln.torch import _checkpoint, _codes, _shards
from kiln.torch._checkpoint import Group, State

TORCH_DTYPES: dict[str, torch.dtype] = {ours: getattr(torch, name) for ours, name in DTYPES.items()}
_NAMES = {None: ""} | {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_of(entry: Entry, parameter: torch.dtype, option: torch.dtype | None) -> torch.dtype:
    return TORCH_DTYPES[entry.dtype_for(_NAMES.get(parameter, ""), _NAMES[option])]


def element(usage: Usage) -> torch.dtype:
    """The dtype of arithmetic."""
    return torch.float64 if usage.is_wide else torch.float32


def of_members(program: Program) -> list[Entry]:
    """What each parameter has of its own, but for a master, which is as in any optimizer."""
    return [x for x in program.state if x.shape != "scalar" and x.role != "master"]


def scalar(entry: Entry, device: torch.device) -> torch.Tensor:
    return torch.full((), entry.initial, dtype=TORCH_DTYPES[entry.dtype], device=device)


def lay_out(
    program: Program, parameter: torch.Tensor, group: Group, labels: dict[str, Label]
) -> Member:
    dtype, option = _NAMES.get(parameter.dtype, ""), _NAMES[group["state_dtype"]]
    return program.member(dtype, parameter.shape, _shards.local_size(parameter), option, labels)


def _zeros(member: Member, name: str, parameter: torch.Tensor) -> torch.Tensor:
    dtype, length = member.state[name]
    if length is None:
        return torch.zeros_like(parameter, dtype=TORCH_DTYPES[dtype])
    return torch.zeros(length, dtype=TORCH_DTYPES[dtype], device=parameter.device)


def start(
    entry: Entry, parameter: torch.Tensor, member: Member, running: Group | None
) -> torch.Tensor:
    """One parameter's own. `running` has the shared scalars, if it joins a run that has begun."""
    if entry.shape != "member_scalar":
        tensor = _zeros(member, entry.name, parameter)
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


def saved_form(state: State) -> State:
    """With each 8-bit moment as its values."""
    coded = [
        name for name in state if f"{name}_scales" in state and state[name].dtype in _codes.DTYPES
    ]
    saved = dict(state)
    for name in coded:
        saved[name] = _codes.decoded(state[name], saved.pop(f"{name}_scales"))
    return saved


def restored(
    where: str,
    saved: State,
    parameter: torch.Tensor,
    group: Group,
    needed: Member,
    known: tuple[Program, Member],
) -> State:
    """`known` also has the state that a momentum of 0 leaves idle, and the scales of codes."""
    program, member = known
    entries = {
        x.name: x
        for x in of_members(program)
        if x.shape == "member_scalar" or x.name in member.state
    }
    for name in sorted(saved.keys() - entries.keys()):
        raise ArgumentError(f"{where} also has '{name}'; another rule saved it")
    state: State = {}
    for name, entry in entries.items():
        if entry.role == "scales" or (name not in saved and name not in needed.state):
            continue
        if name not in saved:
            raise ArgumentError(f"{where} has no '{name}'; another kind of optimizer saved it")
        if entry.shape == "member_scalar":
            state[name] = scalar(entry, parameter.device).copy_(saved[name])
            continue
        if not saved[name].is_floating_point():
            raise ArgumentError(f"{where} has an '{name}' of {saved[name].dtype}, not of floats")
        dtype = TORCH_DTYPES[member.state[name][0]]
        like = parameter if entry.shape == "tensor" else _zeros(member, name, parameter)
        subject = f"{where} has an '{name}'"
        if dtype in _codes.DTYPES:
            values = _checkpoint.restored_tensor(subject, saved[name], like, torch.float32)
            scales = state[f"{name}_scales"] = _zeros(member, f"{name}_scales", parameter)
            state[name] = _codes.encoded(values, dtype, scales)
            continue
        if not entry.dtype and group["state_dtype"] in (None, *_codes.DTYPES):
            dtype = _checkpoint.default_state_dtype(saved[name].dtype)
        state[name] = _checkpoint.restored_tensor(subject, saved[name], like, dtype)
    return state
