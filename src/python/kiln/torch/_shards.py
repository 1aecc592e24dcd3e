"""DTensor parameters, as FSDP2 makes them. Each rank steps its own shards."""

import functools
import math
import sys
from typing import Any

import torch

from kiln._errors import ArgumentError


def _dtensor() -> Any:
    """Whoever holds a DTensor has imported it."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(tensor: object) -> bool:
    return type(tensor) is _dtensor()


def local_size(tensor: Any) -> int:
    return int((tensor.to_local() if is_sharded(tensor) else tensor).numel())


def is_one_range(tensor: Any) -> bool:
    """Whether this rank's elements are neighbours in the whole, as FSDP2's are."""
    placements = tensor.placements if is_sharded(tensor) else ()
    return all(
        how.is_replicate() or (type(how).__name__, getattr(how, "dim", None)) == ("Shard", 0)
        for how in placements
    )


def splits(tensor: Any) -> list[int]:
    """The axes of its mesh along which ranks hold different parts."""
    placements = enumerate(tensor.placements if is_sharded(tensor) else ())
    return [i for i, how in placements if not how.is_replicate() and tensor.device_mesh.size(i) > 1]


def own_part(whole: torch.Tensor, like: Any) -> Any:
    """What this rank would hold of `whole`, were that sharded as `like` is."""
    shared = _dtensor().from_local(whole, like.device_mesh)
    return shared.redistribute(placements=like.placements).to_local()


def selected(arguments: dict[str, Any], places: list[int]) -> dict[str, Any]:
    """A list call's arguments, for those of its members."""
    return {
        name: [value[i] for i in places] if isinstance(value, list) else value
        for name, value in arguments.items()
    }


def any_sharded(tensors: list[torch.Tensor]) -> bool:
    dtensor = _dtensor()
    return dtensor is not None and dtensor in set(map(type, tensors))


def localized(arguments: dict[str, Any]) -> dict[str, Any]:
    """A list call's arguments, with this rank's shard in place of each DTensor."""
    dtensor = _dtensor()

    def local(value: Any) -> Any:
        if isinstance(value, list):
            return [x.to_local() if type(x) is dtensor else x for x in value]
        return value.to_local() if type(value) is dtensor else value

    if "g" in arguments:
        # Tensor parallelism leaves some gradients as partial sums.
        gradients = [
            g.redistribute(placements=p.placements)
            if type(g) is dtensor and g.placements != p.placements
            else g
            for p, g in zip(arguments["p"], arguments["g"], strict=True)
        ]
        arguments = arguments | {"g": gradients}
    return {name: local(value) for name, value in arguments.items()}


@functools.cache
def _offset(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> int:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, corner = compute_local_shape_and_global_offset(shape, mesh, placements)
    return sum(start * math.prod(shape[axis + 1 :]) for axis, start in enumerate(corner))


def offsets(parameters: list[Any]) -> list[int]:
    """Where each shard begins in its whole, so that rounding noise ignores the world's size."""
    return [
        _offset(p.shape, p.device_mesh, p.placements) if is_sharded(p) else 0 for p in parameters
    ]


class Team:
    """The ranks that hold the parameters between them."""

    def __init__(self, caller: str, parameters: list[Any]) -> None:
        meshes = dict.fromkeys(p.device_mesh for p in parameters if is_sharded(p))
        self._mesh = max(meshes, key=lambda mesh: mesh.size())
        ranks = set(self._mesh.mesh.flatten().tolist())
        if not all(ranks.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes):
            raise ArgumentError(
                f"{caller}: no parameter's device mesh holds the ranks of all the others, so they "
                "have no global norm; use one optimizer for each mesh"
            )

    def shares(self, parameters: list[Any]) -> list[float]:
        """For each parameter, 1 over the number of ranks that hold the same elements."""

        def shards(p: Any) -> int:
            split = enumerate(p.placements) if is_sharded(p) else ()
            return math.prod(p.device_mesh.size(i) for i, how in split if not how.is_replicate())

        return [shards(p) / self._mesh.size() for p in parameters]

    def add_up(self, totals: torch.Tensor) -> None:
        for group in self._mesh.get_all_groups():
            torch.distributed.all_reduce(totals, group=group)
