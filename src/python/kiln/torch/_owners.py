"""Work on whole tensors that are split between ranks, with each tensor's done by one rank.

Ranks send the tensor's owner their parts of it, and the owner sends the parts of the result back.
"""

import abc
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from kiln.torch import _shards

# The elements that a rank owns in one exchange, unless one parameter has more.
ROUND_ELEMENTS = 1 << 27

Tensors = list[torch.Tensor]


def _joined(lists: list[list[Any]]) -> list[Any]:
    return [item for own in lists for item in own]


def _team_of(parameter: Any) -> Any:
    """The ranks that each hold one run of one axis, or None if it is split in another way."""
    from torch.distributed.tensor import Shard

    first, *more = _shards.splits(parameter)
    is_plain = not more and type(parameter.placements[first]) is Shard
    return parameter.device_mesh.get_group(first) if is_plain else None


def _part_of(whole: torch.Tensor, parameter: Any, rank: int, ranks: int) -> torch.Tensor:
    axis = parameter.placements[_shards.splits(parameter)[0]].dim
    size = whole.shape[axis]
    most = -(-size // ranks)
    start = min(rank * most, size)
    return whole.narrow(axis, start, min(most, size - start))


class Exchange(abc.ABC):
    """Its tensors are shaped and split as `parameters` are. `places` are indices of those."""

    def __init__(self, parameters: list[Any], dtype: torch.dtype) -> None:
        self.parameters, self._dtype = parameters, dtype

    @abc.abstractmethod
    def cost(self, place: int) -> int:
        """In any unit."""

    @abc.abstractmethod
    def give(self, places: list[int], parts: Tensors) -> None:
        """Fills this rank's parts."""

    @abc.abstractmethod
    def work(self, places: list[int], wholes: Tensors) -> Tensors:
        """The results, which may be `wholes` themselves."""

    @abc.abstractmethod
    def take(self, places: list[int], parts: Tensors) -> None:
        """Uses this rank's parts of the results."""

    def run(self) -> None:
        teams: dict[Any, list[int]] = {}
        for place, parameter in enumerate(self.parameters):
            teams.setdefault(_team_of(parameter), []).append(place)
        for place in teams.pop(None, ()):
            self._run_everywhere(place)
        for team, places in teams.items():
            for owned in self._rounds(places, team.size()):
                self._run_on_owners(team, owned)

    def _empty(self, shape: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self.parameters[0].device)

    def _packed(
        self, shapes: list[list[torch.Size]]
    ) -> tuple[torch.Tensor, list[int], list[Tensors]]:
        """A buffer with tensors of these shapes for each rank, each rank's size, and those."""
        # Each starts at a multiple of 16 bytes.
        sizes = [[-(-math.prod(shape) // 8) * 8 for shape in own] for own in shapes]
        totals = [sum(own) for own in sizes]
        buffer = self._empty(sum(totals))
        rooms = iter(buffer.split_with_sizes(_joined(sizes) or [0]))
        parts = [[next(rooms)[: math.prod(shape)].view(shape) for shape in own] for own in shapes]
        return buffer, totals, parts

    def _rounds(self, places: list[int], ranks: int) -> Iterator[list[list[int]]]:
        """For each exchange, the parameters that each rank owns. Every rank works out the same."""
        costs = {place: self.cost(place) for place in places}
        owned: list[list[int]] = [[] for _ in range(ranks)]
        for place in sorted(places, key=costs.__getitem__, reverse=True):
            idlest = min(owned, key=lambda own: sum(map(costs.__getitem__, own)))
            held = sum(self.parameters[i].numel() for i in (*idlest, place))
            if idlest and held > ROUND_ELEMENTS:
                yield owned
                owned = [[] for _ in owned]
                idlest = owned[0]
            idlest.append(place)
        yield owned

    def _run_on_owners(self, team: Any, owned: list[list[int]]) -> None:
        ranks, mine = len(owned), owned[team.rank()]
        own = [self.parameters[i] for i in mine]
        wholes = [self._empty(p.shape) for p in own]

        def parts_of(tensors: Tensors) -> list[Tensors]:
            pairs = list(zip(tensors, own, strict=True))
            return [[_part_of(x, p, rank, ranks) for x, p in pairs] for rank in range(ranks)]

        shards = [[self.parameters[i].to_local().shape for i in places] for places in owned]
        sent, sent_sizes, to_owners = self._packed(shards)
        wanted = parts_of(wholes)
        got, got_sizes, from_ranks = self._packed([[x.shape for x in row] for row in wanted])
        places, parts = _joined(owned), _joined(to_owners)

        self.give(places, parts)
        dist.all_to_all_single(got, sent, got_sizes, sent_sizes, group=team)
        if own:
            torch._foreach_copy_(_joined(wanted), _joined(from_ranks))
            torch._foreach_copy_(_joined(from_ranks), _joined(parts_of(self.work(mine, wholes))))
        dist.all_to_all_single(sent, got, sent_sizes, got_sizes, group=team)
        self.take(places, parts)

    def _run_everywhere(self, place: int) -> None:
        """Every rank works on the whole."""
        parameter = self.parameters[place]
        split: Any = torch.empty_like(
            parameter, dtype=self._dtype, memory_format=torch.contiguous_format
        )
        self.give([place], [split.to_local()])
        (result,) = self.work([place], [split.full_tensor().contiguous()])
        self.take([place], [_shards.own_part(result, parameter)])
