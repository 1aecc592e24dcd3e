"""What each parameter has under a rule. src/optim/member.hpp explains the fields."""

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from kiln._errors import ArgumentError
from kiln._frameworks import describe

# A branch, and Muon's reduction axes and output axes.
Label = tuple[int, tuple[int, ...], tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class MuonDimensionNumbers:
    """The axes that make a parameter's matrices. All others make a batch of them."""

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


def is_dimension_numbers(value: object) -> bool:
    """Kiln's, or optax's."""
    return hasattr(value, "reduction_axis") and hasattr(value, "output_axis")


def _axes(axes: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, axes if isinstance(axes, Sequence) else [axes]))


class Labels(NamedTuple):
    """A user's labels, or a function that makes them. `keys` is None for Muon's."""

    keys: tuple[Hashable, ...] | None
    given: Any

    @property
    def argument(self) -> str:
        return "muon_weight_dimension_numbers" if self.keys is None else "param_labels"

    def label(self, caller: str, value: Any) -> Label:
        if self.keys is None and is_dimension_numbers(value):
            return 1, _axes(value.reduction_axis), _axes(value.output_axis)
        if self.keys is None and value is None:
            return 0, (), ()
        if self.keys is not None and isinstance(value, Hashable) and value in self.keys:
            return self.keys.index(value), (), ()
        wanted = "MuonDimensionNumbers or None" if self.keys is None else f"one of {[*self.keys]}"
        raise ArgumentError(
            f"{caller}: each of '{self.argument}' must be {wanted}, but one is {describe(value)}"
        )


class Member(NamedTuple):
    # The dtype, and the length of a vector or else None.
    state: dict[str, tuple[str, int | None]]
    extents: dict[str, int]
    choices: list[str]
    partials: dict[str, int]

    def argument(self, name: str) -> int | None:
        """For an input of the kind "extent" or "choice"."""
        return True if name in self.choices else self.extents.get(name)
