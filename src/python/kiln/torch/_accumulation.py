"""MultiSteps across processes, in the calls whose gradients torch has not reduced.

DDP's `no_sync` counts on `.grad` to carry a rank's gradients until the next reduction. MultiSteps
takes them from there at each call, so that reduction would cover its own call alone.
"""

import functools
import gc
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from kiln._errors import ArgumentError

# Each DDP, and whether its last forward pass with gradients was seen to be outside `no_sync`.
_wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, bool] = weakref.WeakKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_pass(ddp: DistributedDataParallel, _: object) -> None:
    """DDP's own flag does not tell `no_sync` from a later pass under `no_grad`."""
    if torch.is_grad_enabled():
        _wrappers[ddp] = ddp.require_backward_grad_sync


def _note(module: Any, *_: object) -> None:
    if issubclass(type(module), DistributedDataParallel) and module not in _wrappers:
        _wrappers[module] = False
        module.register_forward_pre_hook(_note_pass)


@functools.cache
def watch_for_ddp() -> None:
    """Nothing leads from a parameter to its DDP, so this looks for all that are and will be."""
    torch.nn.modules.module.register_module_module_registration_hook(_note)
    if dist.is_available() and dist.is_initialized():
        for candidate in gc.get_objects():
            _note(candidate)


def reduce_unsynced(caller: str, groups: list[list[torch.Tensor]], *, is_scaled: bool) -> None:
    """Averages the gradients of a pass under `no_sync`, so that every rule sees the same ones."""
    unsynced = [
        ddp
        for ddp, has_synced in _wrappers.items()
        if not (has_synced or getattr(ddp, "require_forward_param_sync", True))
        and ddp.process_group.size() > 1
    ]
    if not unsynced:
        return
    owners = {id(p): ddp for ddp in unsynced for p in ddp._module_parameters}
    # In the parameters' order, which unlike that of a set is the same on every rank.
    shares: dict[DistributedDataParallel, list[torch.Tensor]] = {}
    for parameter in (p for group in groups for p in group if id(p) in owners):
        shares.setdefault(owners[id(parameter)], []).append(parameter)
    for ddp, parameters in shares.items():
        if is_scaled or ddp._join_config.enable:
            cause = "a GradScaler" if is_scaled else "DDP's join"
            raise ArgumentError(
                f"{caller}: MultiSteps cannot run under no_sync with {cause}, since the ranks may "
                "then skip different calls; leave no_sync out"
            )
        _average(parameters, ddp.process_group)


@torch.no_grad()
def _average(parameters: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    is_used = [p.grad is not None for p in parameters]
    users = torch.tensor(is_used, dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(users, group=group)
    pending = []
    for parameter, count in zip(parameters, users.tolist(), strict=True):
        if count > 0:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = gradient
            # Divided first, as DDP does, so that a 16-bit sum cannot overflow.
            part = gradient.div_(group.size()).contiguous()
            pending.append((gradient, part, dist.all_reduce(part, group=group, async_op=True)))
    for gradient, part, work in pending:
        work.wait()
        gradient.copy_(part)
