"""A rule's step on DTensors: a kernel for each pass, and what the ranks exchange between them."""

from typing import Any

import torch

from kiln._errors import ArgumentError
from kiln.optim._members import Member
from kiln.optim._rule import Iteration, Program, Stage, Usage
from kiln.torch import _rule_state, _shards
from kiln.torch._base import Arguments
from kiln.torch._owners import Exchange, Tensors


def _iterate(stage: Stage, call: Arguments, places: list[int], matrices: Tensors) -> None:
    taken = {name: value for name, value in call.items() if name in stage.parameters}
    stage.kernel(**_shards.selected(taken, places), x=matrices)


class _Iterating(Exchange):
    """Muon's iteration, in place on the parts in `call["x"]`."""

    def __init__(self, stage: Stage, parameters: list[Any], call: Arguments) -> None:
        self._stage, self._parts = stage, call.pop("x")
        super().__init__(parameters, self._parts[0].dtype)
        self._call = call

    def cost(self, place: int) -> int:
        parameter = self.parameters[place]
        return int(parameter.numel() * sorted(parameter.shape)[-2])

    def give(self, places: list[int], parts: Tensors) -> None:
        torch._foreach_copy_(parts, [self._parts[i] for i in places])

    def work(self, places: list[int], wholes: Tensors) -> Tensors:
        _iterate(self._stage, self._call, places, wholes)
        return wholes

    def take(self, places: list[int], parts: Tensors) -> None:
        torch._foreach_copy_([self._parts[i] for i in places], parts)


def _orthogonalize(iteration: Iteration, parameters: list[Any], call: Arguments) -> None:
    parts = call[iteration.name]
    whole: list[int] = []
    split: list[int] = []
    for place in (i for i, part in enumerate(parts) if part is not None):
        (split if _shards.splits(parameters[place]) else whole).append(place)
    _iterate(iteration.stage, call, whole, [parts[i] for i in whole])
    if split:
        own = _shards.selected(call | {"x": parts}, split)
        _Iterating(iteration.stage, [parameters[i] for i in split], own).run()


def _add_sums(
    program: Program, number: int, layouts: list[Member], dtype: torch.dtype, call: Arguments
) -> torch.Tensor:
    """Gives `call` room for the sums of that pass, all in the one tensor that it returns."""
    names = [name for name, own in program.partials.items() if own == number]
    lengths = [member.partials[name] for name in names for member in layouts]
    count = program.sums[number - 1]
    sums = torch.empty(count + sum(lengths), dtype=dtype, device=call["p"][0].device)
    totals, *parts = torch.split(sums, [count, *lengths])
    if count:
        call[f"totals{number}"] = totals
    for index, name in enumerate(names):
        call[name] = parts[index * len(layouts) : (index + 1) * len(layouts)]
    return sums


def step(
    caller: str, program: Program, usage: Usage, layouts: list[Member], call: Arguments
) -> None:
    """`layouts` are those of the call's members."""
    parameters = call["p"]
    has_lines = any(name.endswith("_rows") for name in program.partials)
    if has_lines and not all(map(_shards.is_one_range, parameters)):
        raise ArgumentError(
            f"{caller}: this rule sums rows and columns, so a DTensor must be sharded on its first "
            "axis alone"
        )
    call = _shards.localized(call)
    if "offset" in program.stages[-1].parameters:
        call["offset"] = _shards.offsets(parameters)
    matrix_dtype = torch.bfloat16 if usage.has_narrow_state else torch.float32
    if program.sums:
        team = _shards.Team(caller, parameters)
        shares = team.shares(parameters)
    for number, stage in enumerate(program.stages[:-1], 1):
        sums = _add_sums(program, number, layouts, _rule_state.element(usage), call)
        iterations = [x for x in program.iterations if x.after_pass == number]
        for name, _, _ in iterations:
            call[name] = [
                p.new_empty(p.shape, dtype=matrix_dtype) if name in member.partials else None
                for p, member in zip(call["p"], layouts, strict=True)
            ]
        stage.kernel(**call, share=shares)
        if sums.numel():
            team.add_up(sums)
        for iteration in iterations:
            _orthogonalize(iteration, parameters, call)
    program.stages[-1].kernel(**call)
