"""A drop-in's step on DTensors that its kernel needs whole. Every rank takes all of that step."""

import functools
from typing import Any

import torch

import kiln
from kiln.torch import _shards
from kiln.torch._base import Arguments
from kiln.torch._fused import Later


def _whole(value: Any) -> Any:
    if not _shards.is_sharded(value):
        return value
    # NCCL has no int16, in which masters are kept.
    return value.int().full_tensor().short() if value.dtype == torch.int16 else value.full_tensor()


def _step(kernel: str, call: Arguments) -> None:
    members = {name: value[0] for name, value in call.items() if isinstance(value, list)}
    wholes = {name: _whole(member) for name, member in members.items()}
    kiln.kernel(kernel)(**call | {name: [whole] for name, whole in wholes.items()})
    for name, member in members.items():
        if name != "g" and _shards.is_sharded(member):
            member.to_local().copy_(_shards.own_part(wholes[name], member))


def set_aside(kernel: str, call: Arguments, needs_whole: list[bool], later: Later) -> Arguments:
    """The call without those members. They are gathered later, one at a time."""
    for place in (i for i, flag in enumerate(needs_whole) if flag):
        later.append(functools.partial(_step, kernel, _shards.selected(call, [place])))
    return _shards.selected(call, [i for i, flag in enumerate(needs_whole) if not flag])
