"""bitsandbytes' state for DTensors.

The codes are sharded as their parameter is, and every rank has all scales. So a checkpoint is that
of one process, and loads at any size of the world.
"""

import functools
import math
from typing import Any

import torch

from kiln.torch import _gathered, _shards
from kiln.torch._base import Arguments
from kiln.torch._bitsandbytes import BLOCK
from kiln.torch._fused import Later


def _has_split_codes(call: Arguments, place: int) -> bool:
    return call["m"][place].dtype == torch.uint8 and bool(_shards.splits(call["p"][place]))


def _shards_begin_at_blocks(parameter: Any) -> bool:
    first, *more = _shards.splits(parameter)
    rows = -(-parameter.shape[0] // parameter.device_mesh.size(first))
    size = rows * math.prod(parameter.shape[1:])
    return not more and _shards.is_one_range(parameter) and size % BLOCK == 0


def _share(team: Any, scales: list[tuple[torch.Tensor, slice]]) -> None:
    """Each rank has written its own slice of each."""
    wholes = [whole for whole, _ in scales]
    joined = wholes[0].new_zeros(sum(map(len, wholes)))
    pieces = joined.split_with_sizes(list(map(len, wholes)))
    own = [piece[blocks] for piece, (_, blocks) in zip(pieces, scales, strict=True)]
    torch._foreach_copy_(own, [whole[blocks] for whole, blocks in scales])
    torch.distributed.all_reduce(joined, group=team)
    torch._foreach_copy_(wholes, pieces)


def localized(kernel: str, call: Arguments, later: Later) -> Arguments:
    cuts_blocks = [
        _has_split_codes(call, place) and not _shards_begin_at_blocks(parameter)
        for place, parameter in enumerate(call["p"])
    ]
    call = _gathered.set_aside(kernel, call, cuts_blocks, later)
    local = _shards.localized(call)
    teams: dict[Any, list[tuple[torch.Tensor, slice]]] = {}
    for place, (p, offset) in enumerate(zip(call["p"], _shards.offsets(call["p"]), strict=True)):
        if not _has_split_codes(call, place):
            continue
        first = offset // BLOCK
        blocks = slice(first, first + math.ceil(_shards.local_size(p) / BLOCK))
        scales = teams.setdefault(p.device_mesh.get_group(*_shards.splits(p)), [])
        for name in (name for name in call if name.endswith("_scales")):
            local[name][place] = call[name][place][blocks]
            scales.append((call[name][place], blocks))
    later += (functools.partial(_share, *pair) for pair in teams.items())
    return local
