"""Muon on matrices that are split between ranks.

Each rank advances its part of the momentum, and sends the matrix's owner its part of what is to be
orthogonalized. The owner sends the parts of the result back, and each rank moves its own weights.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import kiln
from kiln._core import Kernel
from kiln.torch import _shards
from kiln.torch._base import Arguments
from kiln.torch._matrices import as_batch, batch_shape

# The elements that a rank owns in one exchange, unless one parameter has more.
ROUND_ELEMENTS = 1 << 27

_TEXT = """
import _muon
import _newton_schulz

kernel muon_momentum<G: float, M: float>(
    g: each G[batch?, rows, columns], m: each inout M[batch?, rows, columns],
    x: each out bf16[batch?, rows, columns], momentum: f64, nesterov: bool, grad_scale: f32?,
    found_inf: f32?, counter: each inout f32[]?, seed: u64?, tensor_id: each u32?,
    offset: each i64) {
  check_momentum(momentum)
  let step = step_of(found_inf, counter, false, seed, tensor_id, offset)
  let source = momentum_of(g, m, momentum, nesterov, grad_scale, step)
  for_tiles(batch, rows, columns, fn(item, row, column) {
    x[item, row, column] = bf16(source(item, row, column))
  })
}

kernel muon_descent<P: float, R: i16 | f32>(
    p: each inout P[batch?, rows, columns], x: each bf16[batch?, rows, columns],
    whole_rows: each i64, whole_columns: each i64, lr: f64, weight_decay: f64,
    match_rms_adamw: bool, found_inf: f32?, counter: each inout f32[]?, seed: u64?,
    tensor_id: each u32?, offset: each i64, master: each inout R[batch?, rows, columns]?) {
  check_descent(P(0), R(0), present(master), lr)
  let step = step_of(found_inf, counter, true, seed, tensor_id, offset)
  let factor = shape_factor(whole_rows, whole_columns, match_rms_adamw)
  descend_along(fn(item, row, column) => x[item, row, column], p, master,
                {lr, weight_decay, factor}, step)
}"""


@functools.cache
def _kernel(name: str) -> tuple[Kernel, frozenset[str]]:
    """With the names of its parameters."""
    kernel = kiln.kernel(name) if name == "orthogonalize" else kiln.parse(_TEXT, name)
    return kernel, frozenset(parameter["name"] for parameter in kernel._parameters)


def _call(name: str, arguments: Arguments) -> None:
    kernel, takes = _kernel(name)
    kernel(**{key: value for key, value in arguments.items() if key in takes})


def _joined(lists: list[list[Any]]) -> list[Any]:
    return [item for own in lists for item in own]


def _selected(lists: Arguments, places: list[int]) -> Arguments:
    return {name: [items[i] for i in places] for name, items in lists.items()}


def _splits(parameter: Any) -> list[int]:
    """The axes of its mesh along which ranks hold different parts."""
    if not _shards.is_sharded(parameter):
        return []
    placements = enumerate(parameter.placements)
    return [
        i for i, how in placements if not how.is_replicate() and parameter.device_mesh.size(i) > 1
    ]


def _has_whole_matrices(parameter: Any) -> bool:
    return all(parameter.placements[i].dim < parameter.ndim - 2 for i in _splits(parameter))


def _team_of(parameter: Any) -> Any:
    """The ranks that each hold one run of one axis, or None if it is split in another way."""
    from torch.distributed.tensor import Shard

    first, *more = _splits(parameter)
    is_plain = not more and type(parameter.placements[first]) is Shard
    return parameter.device_mesh.get_group(first) if is_plain else None


def _part_of(whole: torch.Tensor, parameter: Any, rank: int, ranks: int) -> torch.Tensor:
    axis = parameter.placements[_splits(parameter)[0]].dim
    size = whole.shape[axis]
    most = -(-size // ranks)
    start = min(rank * most, size)
    return whole.narrow(axis, start, min(most, size - start))


def _packed(
    shapes: list[list[torch.Size]], device: torch.device
) -> tuple[torch.Tensor, list[int], list[list[torch.Tensor]]]:
    """A buffer with tensors of these shapes for each rank, each rank's size, and the tensors."""
    # Each starts at a multiple of 16 bytes.
    sizes = [[-(-math.prod(shape) // 8) * 8 for shape in own] for own in shapes]
    totals = [sum(own) for own in sizes]
    buffer = torch.empty(sum(totals), dtype=torch.bfloat16, device=device)
    rooms = iter(buffer.split_with_sizes(_joined(sizes) or [0]))
    parts = [[next(rooms)[: math.prod(shape)].view(shape) for shape in own] for own in shapes]
    return buffer, totals, parts


@dataclasses.dataclass
class Step:
    """The step of the parameters that one team of ranks holds."""

    scalars: Arguments
    parameters: list[Any]
    # This rank's parts.
    lists: Arguments
    heads: int
    team: Any

    def run(self) -> None:
        if self.team is None:
            for place in range(len(self.parameters)):
                self._run_everywhere(place)
        else:
            for owned in self._rounds():
                self._run_on_owners(owned)

    def _rounds(self) -> Iterator[list[list[int]]]:
        """For each exchange, the parameters that each rank owns. Every rank works out the same."""

        def work(place: int) -> int:
            batch, rows, columns = batch_shape(self.parameters[place].shape, self.heads)
            return batch * rows * columns * min(rows, columns)

        owned: list[list[int]] = [[] for _ in range(self.team.size())]
        for place in sorted(range(len(self.parameters)), key=work, reverse=True):
            idlest = min(owned, key=lambda own: sum(map(work, own)))
            held = sum(self.parameters[i].numel() for i in (*idlest, place))
            if idlest and held > ROUND_ELEMENTS:
                yield owned
                owned = [[] for _ in owned]
                idlest = owned[0]
            idlest.append(place)
        yield owned

    def _run_on_owners(self, owned: list[list[int]]) -> None:
        ranks, device = len(owned), self.lists["p"][0].device
        own = [self.parameters[i] for i in owned[self.team.rank()]]
        wholes = [torch.empty(p.shape, dtype=torch.bfloat16, device=device) for p in own]
        results = [torch.empty_like(whole) for whole in wholes]

        def parts_of(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
            pairs = list(zip(tensors, own, strict=True))
            return [[_part_of(x, p, rank, ranks) for x, p in pairs] for rank in range(ranks)]

        shards = [[self.lists["p"][i].shape for i in places] for places in owned]
        sent, sent_sizes, to_owners = _packed(shards, device)
        wanted = parts_of(wholes)
        got, got_sizes, from_ranks = _packed([[x.shape for x in row] for row in wanted], device)
        places, directions = _joined(owned), _joined(to_owners)

        self._call_on_parts("muon_momentum", places, directions)
        dist.all_to_all_single(got, sent, got_sizes, sent_sizes, group=self.team)
        if own:
            torch._foreach_copy_(_joined(wanted), _joined(from_ranks))
            self._orthogonalize(wholes, results)
            torch._foreach_copy_(_joined(from_ranks), _joined(parts_of(results)))
        dist.all_to_all_single(sent, got, sent_sizes, got_sizes, group=self.team)
        self._call_on_parts("muon_descent", places, directions)

    def _run_everywhere(self, place: int) -> None:
        """Every rank orthogonalizes the whole."""
        from torch.distributed.tensor import DTensor

        parameter = self.parameters[place]
        direction: Any = torch.empty_like(
            parameter, dtype=torch.bfloat16, memory_format=torch.contiguous_format
        )
        self._call_on_parts("muon_momentum", [place], [direction.to_local()])
        whole = direction.full_tensor().contiguous()
        result = torch.empty_like(whole)
        self._orthogonalize([whole], [result])
        shared = DTensor.from_local(result, parameter.device_mesh)
        part = shared.redistribute(placements=parameter.placements).to_local()
        self._call_on_parts("muon_descent", [place], [part])

    def _orthogonalize(self, sources: list[torch.Tensor], results: list[torch.Tensor]) -> None:
        x, y = ([t.view(batch_shape(t.shape, self.heads)) for t in ts] for ts in (sources, results))
        _call("orthogonalize", self.scalars | {"x": x, "y": y})

    def _call_on_parts(self, name: str, places: list[int], directions: list[torch.Tensor]) -> None:
        lists = _selected(self.lists, places)
        lists["x"] = [x.reshape(batch_shape(x.shape, 1)) for x in directions]
        _call(name, self.scalars | as_batch(lists, 1))


def separate(scalars: Arguments, lists: Arguments, heads: int) -> tuple[Arguments, list[Step]]:
    """The lists of the matrices that this rank holds whole, and the steps of the others."""
    parameters = lists["p"]
    local = _shards.localized(lists) | {"offset": _shards.offsets(parameters)}
    whole: list[int] = []
    teams: dict[Any, list[int]] = {}
    for place, parameter in enumerate(parameters):
        own = whole if _has_whole_matrices(parameter) else teams.setdefault(_team_of(parameter), [])
        own.append(place)
    shapes = [batch_shape(p.shape, heads) for p in parameters]
    sizes = {"whole_rows": [s[1] for s in shapes], "whole_columns": [s[2] for s in shapes]}
    steps = [
        Step(scalars, [parameters[i] for i in own], _selected(local | sizes, own), heads, team)
        for team, own in teams.items()
    ]
    return _selected(local, whole), steps
