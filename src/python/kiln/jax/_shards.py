"""Runs elementwise work on each device's own shards. XLA would gather them for a foreign call."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

# Each value is a scalar that all devices share, or a list with an array or None for each parameter.
Arrays = dict[str, Any]


class Split(NamedTuple):
    """The mesh axes to add a sum over, and for each parameter 1 over its number of replicas."""

    axes: tuple[str, ...]
    shares: list[float]


Work = Callable[[Arrays, Split | None], Arrays]


def mesh_of_all(sharding: Any) -> Mesh:
    """For a program none of whose inputs lies on a mesh. Every device then does all of the work."""
    return Mesh(sorted(sharding.device_set, key=lambda device: device.id), ("all",))


def _split_of(mesh: Any, specs: list[PartitionSpec]) -> Split:
    def shards(spec: PartitionSpec) -> int:
        return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(tuple(spec)))

    return Split(tuple(mesh.axis_names), [shards(spec) / mesh.size for spec in specs])


def _laid_out(arrays: Arrays, of_members: list[Any], of_scalars: Any) -> Arrays:
    def listed(members: list[Any]) -> list[Any]:
        return [None if x is None else of for x, of in zip(members, of_members, strict=True)]

    return {name: listed(x) if isinstance(x, list) else of_scalars for name, x in arrays.items()}


def _by_types(work: Work, arrays: Arrays, results: Arrays, types: list[Any], mesh: Any) -> Arrays:
    specs = [member.sharding.spec for member in types]
    wanted = _laid_out(arrays, specs, PartitionSpec())
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), wanted)
    mapped: Any = jax.shard_map(
        lambda local: work(local, _split_of(mesh, specs)),
        mesh=mesh,
        in_specs=(wanted,),
        out_specs=_laid_out(results, specs, PartitionSpec()),
        check_vma=False,
    )
    return dict(mapped(jax.sharding.reshard(arrays, shardings)))


def _by_compiler(work: Work, arrays: Arrays, results: Arrays, leader: str) -> Arrays:
    def partition(mesh: Any, operands: tuple[Arrays], _: Arrays) -> tuple[Any, ...]:
        members = [member.sharding for member in operands[0][leader]]
        split = None if mesh.empty else _split_of(mesh, [sharding.spec for sharding in members])
        if split is None:
            mesh = mesh_of_all(members[0])
            members = [NamedSharding(mesh, PartitionSpec())] * len(members)
        replicated = NamedSharding(mesh, PartitionSpec())
        given, taken = (_laid_out(side, members, replicated) for side in (results, arrays))
        return mesh, lambda local: work(local, split), given, (taken,)

    factors = [
        " ".join(f"m{index}_{axis}" for axis in range(member.ndim))
        for index, member in enumerate(arrays[leader])
    ]
    sides = (", ".join(jax.tree.leaves(_laid_out(side, factors, ""))) for side in (arrays, results))
    partitioned: Any = custom_partitioning(lambda whole: work(whole, None))
    partitioned.def_partition(partition, sharding_rule=" -> ".join(sides))
    return dict(jax.custom_batching.sequential_vmap(partitioned)(arrays))


def on_shards(work: Work, arrays: Arrays, results: Arrays, leader: str) -> Arrays:
    """`results` shows which of the work's results are lists. All are sharded as `leader` is."""
    types = [jax.typeof(member) for member in arrays[leader]]
    mesh = max((member.sharding.mesh for member in types), key=lambda mesh: mesh.size)
    # Inside the user's own shard_map, the arrays are the shards.
    if jax.device_count() == 1 or AxisType.Manual in mesh.axis_types:
        return work(arrays, None)
    if AxisType.Explicit in mesh.axis_types:
        return _by_types(work, arrays, results, types, mesh)
    return _by_compiler(work, arrays, results, leader)


def gathered(work: Work, arrays: Arrays, results: Arrays) -> Arrays:
    """Every device does all of the work. Each result then has the type that `results` shows."""

    def placed(array: Any, like: Any) -> Any:
        sharding = jax.typeof(like).sharding
        is_explicit = AxisType.Explicit in sharding.mesh.axis_types
        return jax.sharding.reshard(array, sharding) if is_explicit else array

    written = work(arrays, None)
    return {name: jax.tree.map(placed, x, results[name]) for name, x in written.items()}
