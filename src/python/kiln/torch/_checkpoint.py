"""An optimizer's checkpoint: torch's own format, with a few more keys in each group.

Version 1 adds `ADDED_KEYS`. A group without them comes from another optimizer, and takes them from
the one that loads it. So it does `master_weights`, which a group has only if it was asked for.
"""

import copy
from typing import Any

import torch

from kiln._errors import ArgumentError
from kiln.torch._counter import counter_at
from kiln.torch._shards import is_sharded

VERSION = 1
ADDED_KEYS = ("kiln_version", "state_dtype", "stochastic_rounding", "seed", "master_weights")

Group = dict[str, Any]
State = dict[str, Any]


def default_state_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of a parameter's state. float16 has too little range for a gradient's square."""
    return torch.float32 if dtype == torch.float16 else dtype


def completed_groups(caller: str, saved: list[Group], current: list[Group]) -> list[Group]:
    """The saved groups, with the current values of the keys that they lack."""
    sizes = [[len(group["params"]) for group in groups] for groups in (saved, current)]
    if sizes[0] != sizes[1]:
        raise ArgumentError(
            f"{caller}: the checkpoint has groups of {sizes[0]} parameters, "
            f"but the optimizer has groups of {sizes[1]}"
        )
    for group in saved:
        if group.get("kiln_version", VERSION) != VERSION:
            raise ArgumentError(
                f"{caller}: the checkpoint has version {group['kiln_version']}, but this Kiln "
                f"reads version {VERSION}; upgrade kiln-jit"
            )
    return [ours | theirs for ours, theirs in zip(current, saved, strict=True)]


def restored_tensor(
    where: str, saved: torch.Tensor, like: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if saved.shape != like.shape:
        raise ArgumentError(
            f"{where} of shape {list(saved.shape)}, but the parameter needs {list(like.shape)}"
        )
    if is_sharded(saved) != is_sharded(like):
        raise ArgumentError(
            f"{where} that is not sharded as the parameter is; load it with "
            "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
        )
    return torch.empty_like(like, dtype=dtype).copy_(saved)


def restored_state(
    where: str, saved: State, parameter: torch.Tensor, moments: dict[str, torch.dtype | None]
) -> State:
    """A copy of one parameter's state, on its device. torch would cast it to its dtype too.

    A moment whose dtype is None keeps the one that it was saved in, unless that is float16.
    """
    state = {name: copy.deepcopy(x) for name, x in saved.items() if name not in moments}
    for name, dtype in moments.items():
        if name not in saved:
            raise ArgumentError(f"{where} has no '{name}'; another kind of optimizer saved it")
        kept = dtype or default_state_dtype(saved[name].dtype)
        state[name] = restored_tensor(f"{where} has an '{name}'", saved[name], parameter, kept)
    if "step" in saved:
        state["step"] = counter_at(float(saved["step"]), parameter.device)
    return state
