"""An operator on DTensors: each rank runs it on its own shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kiln._errors import ArgumentError
from kiln.torch._batching import Split


def is_distributed(value: object) -> bool:
    """Without the class, which takes a second to import."""
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "device_mesh")


def _sharded_axes(inputs: tuple[Any, ...], splits: dict[int, Split], mesh: Any) -> list[int | None]:
    """For each axis of the mesh, the axis that stays sharded as in the first input."""
    shards = dict.fromkeys(splits, 1)
    axes: list[int | None] = []
    for i, placement in enumerate(inputs[0].placements):
        axis = placement.dim if type(placement).__name__ == "Shard" else None
        if axis in splits:
            count = shards[axis] * mesh.size(i)
            sizes = [inputs[j].shape[axis] for j in splits[axis].inputs if inputs[j] is not None]
            if sizes[0] % count == 0 and all(n == 1 or n % count == 0 for n in sizes):
                shards[axis] = count
                axes.append(axis)
                continue
        axes.append(None)
    return axes


def on_shards(
    caller: str,
    operator: Callable[..., Any],
    inputs: tuple[Any, ...],
    splits: dict[int, Split],
    seed: int | None,
) -> Any:
    """Inputs are gathered along any axis that `splits` lacks."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    for x in inputs:
        # Integers are tables and offsets, which every rank has whole.
        is_data = isinstance(x, Tensor) and (x.is_floating_point() or x.dtype == torch.bool)
        if is_data and not is_distributed(x):
            raise ArgumentError(
                f"{caller}: a plain tensor of shape {list(x.shape)} is mixed with DTensors; "
                "make it one with DTensor.from_local"
            )
    mesh = [x for x in inputs if is_distributed(x)][0].device_mesh  # noqa: RUF015
    axes = _sharded_axes(inputs, splits, mesh) if splits else [None] * mesh.ndim

    shards = list(inputs)
    for i, x in enumerate(inputs):
        if not isinstance(x, Tensor):
            continue
        if i == seed:
            # Replicas must draw the same numbers, and shards different ones.
            shards[i] = DTensor.from_local(x, mesh, [Partial("max")] * mesh.ndim).full_tensor()
            index = 0
            for j, axis in enumerate(axes):
                if axis is not None:
                    index = index * mesh.size(j) + mesh.get_local_rank(j)
            shards[i] = shards[i] + index
            continue
        if not is_distributed(x):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        wanted = [
            Shard(axis)
            if axis is not None and i in splits[axis].inputs and x.shape[axis] != 1
            else Replicate()
            for axis in axes
        ]
        # The gradient of what the shards share is the sum of theirs.
        of_gradient = [
            Partial() if axis is not None and placement.is_replicate() else placement
            for axis, placement in zip(axes, wanted, strict=True)
        ]
        shards[i] = x.redistribute(mesh, wanted).to_local(grad_placements=of_gradient)

    def whole(y: Tensor, index: int) -> Tensor:
        placements = [
            Replicate() if axis is None else Shard(splits[axis].output_axes[index]) for axis in axes
        ]
        return DTensor.from_local(y, mesh, placements)

    outputs = operator(*shards)
    if isinstance(outputs, Tensor):
        return whole(outputs, 0)
    return [whole(y, index) for index, y in enumerate(outputs)]
