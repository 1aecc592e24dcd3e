"""A kernel as torch wants an operator: it makes its outputs, and writes nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln._outputs import DTYPES, Output, plan_output
from kiln.torch._memo import Launch, replayed
from kiln.torch._operator import Operator, Rules
from kiln.torch._scalars import integer, real

if TYPE_CHECKING:
    from kiln._core import Kernel, Parameter

_DTYPES = {ours: getattr(torch, theirs) for ours, theirs in DTYPES.items()}
_PYTHON_TYPES = {"Tensor": torch.Tensor, "bool": bool, "float": float, "SymInt": int}


def _schema_type(parameter: Parameter) -> str:
    if parameter["is_tensor"]:
        return "Tensor"
    if parameter["type"] == "bool":
        return "bool"
    return "float" if _DTYPES[parameter["type"]].is_floating_point else "SymInt"


def _empty_in_order_of(
    model: torch.Tensor, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """It has dense rows, and its other axes lie in memory as the model's do, if that has too."""
    strides = model.stride()
    if model.is_contiguous() or strides[-1] != 1 or 0 in strides:
        return model.new_empty(size=shape, dtype=dtype)
    order = sorted(range(len(shape) - 1), key=strides.__getitem__, reverse=True)
    return torch.empty_permuted(shape, [*order, len(order)], dtype=dtype, device=model.device)


class Functional:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._parameters = {parameter["name"]: parameter for parameter in kernel._parameters}
        self.name = kernel._name
        self.tensors = {name for name, p in self._parameters.items() if p["is_tensor"]}
        # Those with axes of their own, and not `[*n]`.
        self.ranked = {name for name in self.tensors if not self._parameters[name]["is_erased"]}
        self.inputs = [name for name, p in self._parameters.items() if not p["is_written"]]
        self.outputs = [name for name, p in self._parameters.items() if p["is_written"]]
        self._types = {name: _schema_type(self._parameters[name]) for name in self.inputs}
        self._python_types = [(name, _PYTHON_TYPES[kind]) for name, kind in self._types.items()]
        self._tensor_positions = [i for i, name in enumerate(self.inputs) if name in self.tensors]
        # For some outputs, the position of an input of their rank whose order of axes they take.
        self._models: dict[str, int] = {}
        self._plan_outputs()
        self._launch = replayed(self._prepare, self._incoming_gradients())

    def lay_out_like(self, output: str, model: str) -> None:
        """Outputs are otherwise contiguous. It must come before `register`."""
        self._models[output] = self.inputs.index(model)

    def register(self, caller: str, name: str, **rules: Any) -> Operator:
        """An operator that takes what `ordered` gives, and returns a list of the outputs."""
        schema = f"({', '.join(self._schema())}) -> Tensor[]"
        return Operator(caller, name, schema, self._run, Rules(empty=self._allocate, **rules))

    def call(self, operator: Operator, values: Sequence[Any]) -> list[torch.Tensor]:
        """`operator` is from `register`, and `values` from `ordered`."""
        tensors = [values[i] for i in self._tensor_positions if values[i] is not None]
        return operator.call_eagerly(values, tensors)  # type: ignore[no-any-return]

    def ordered(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A call's arguments, one for each input and of the operator's types."""
        if len(args) == len(self.inputs) and not kwargs:
            return self._typed(list(args))
        if len(args) > len(self.inputs):
            raise self._refusal(f"takes at most {len(self.inputs)} arguments, but got {len(args)}")
        for name in kwargs:
            if name not in self.inputs[len(args) :]:
                problem = "is given twice" if name in self.inputs else "is unknown"
                raise self._refusal(
                    f"argument '{name}' {problem}; the inputs are {', '.join(self.inputs)}"
                )
        return self._typed([*args, *[kwargs.get(name) for name in self.inputs[len(args) :]]])

    def _typed(self, values: list[Any]) -> list[Any]:
        for i, (name, python_type) in enumerate(self._python_types):
            if type(values[i]) is not python_type:
                values[i] = self._converted(name, values[i])
        return values

    def _schema(self) -> list[str]:
        return [f"{self._types[name]}? a{i}" for i, name in enumerate(self.inputs)]

    def _converted(self, name: str, value: Any) -> Any:
        kind = self._types[name]
        if value is None:
            # Spelled out, so that a backward kernel gets the value that the forward one used.
            value = self._parameters[name]["default"]
        if value is None:
            if not self._parameters[name]["is_optional"]:
                raise self._refusal(f"argument '{name}' is missing")
            return None
        if kind == "Tensor":
            if not isinstance(value, torch.Tensor):
                raise self._refusal(
                    f"argument '{name}' must be a torch tensor, but got {describe(value)}"
                )
            return value
        if getattr(value, "requires_grad", False) and torch.is_grad_enabled():
            raise self._refusal(
                f"argument '{name}' requires a gradient; declare it as a 0-d tensor"
            )
        if kind == "bool":
            if value not in (False, True):
                raise self._refusal(f"argument '{name}' must be a bool, but got {describe(value)}")
            return bool(value)
        return (real if kind == "float" else integer)(self.name, name, value)

    def _plan_outputs(self) -> None:
        """Finds the inputs that give each output its dtype and its sizes."""
        tensors = {i: self._parameters[self.inputs[i]] for i in self._tensor_positions}
        required = [i for i, parameter in tensors.items() if not parameter["is_optional"]]
        if not required or not self.outputs:
            raise self._refusal(
                "an operator needs an `out` tensor, and a tensor that every call gives"
            )
        self._first_tensor = required[0]
        self._ranks = [
            (i, len(p["axes"]))
            for i, p in tensors.items()
            if not p["is_erased"] and not p["optional_axes"]
        ]
        self._layouts: list[Output] = []
        for name in self.outputs:
            output = self._parameters[name]
            if output["is_read"]:
                raise self._refusal(
                    f"'{name}' is `inout`, but an operator changes no input; make it `out`"
                )
            if (layout := plan_output(output, {i: tensors[i] for i in required})) is None:
                raise self._refusal(f"the inputs do not decide the dtype and shape of '{name}'")
            self._layouts.append(layout)

    # In Python, because under torch.compile the sizes are symbols.
    def _allocate(self, *values: Any) -> list[torch.Tensor]:
        shapes = {
            i: tuple(values[i].shape) for i in self._tensor_positions if values[i] is not None
        }
        for i, rank in self._ranks:
            if i in shapes and len(shapes[i]) != rank:
                raise self._refusal(
                    f"argument '{self.inputs[i]}' must have rank {rank}, "
                    f"but has shape {list(shapes[i])}"
                )
        results = []
        for name, layout in zip(self.outputs, self._layouts, strict=True):
            shape, source = layout.shape(shapes), layout.dtype
            dtype = values[source].dtype if isinstance(source, int) else _DTYPES[source]
            if name in self._models:
                results.append(_empty_in_order_of(values[self._models[name]], shape, dtype))
            else:
                results.append(values[self._first_tensor].new_empty(size=shape, dtype=dtype))
        return results

    def _incoming_gradients(self) -> list[int]:
        """The positions of those that a grid may read."""
        return []

    def _prepare(self, *values: Any) -> Launch:
        results = self._allocate(*values)
        named = dict(zip(self.inputs + self.outputs, [*values, *results], strict=True))
        return Launch(self._kernel, named, tuple(results))

    def _run(self, *values: Any) -> list[torch.Tensor]:
        return list(self._launch(*values))

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}")


class Backward(Functional):
    """A kernel that writes `grad_x` for inputs `x`."""

    def request(self, needed: list[str]) -> tuple[list[str], tuple[int, ...]]:
        """The outputs of a call that gives those needed, and its arguments past `inputs`."""
        return self.outputs, ()

    def gradients(
        self, operator: Operator, values: list[Any], rest: tuple[int, ...]
    ) -> list[torch.Tensor]:
        """`values` has one for each input, and `rest` is from `request`."""
        return self.call(operator, [*self._typed(values), *rest])

    def _incoming_gradients(self) -> list[int]:
        return [i for i, x in enumerate(self.inputs) if x.startswith("grad_") and x in self.ranked]


class DerivedBackward(Backward):
    """The compiler's, which writes only the gradients that it is asked for.

    Its operator's last argument has a bit for each of them.
    """

    def __init__(self, forward: Kernel) -> None:
        super().__init__(forward._derivative())
        self.name = forward._name

    def request(self, needed: list[str]) -> tuple[list[str], tuple[int, ...]]:
        wanted = self._always_wanted
        for name in needed:
            wanted |= self._bits[name]
        return self._written(wanted), (wanted,)

    def gradients(
        self, operator: Operator, values: list[Any], rest: tuple[int, ...]
    ) -> list[torch.Tensor]:
        if torch.are_deterministic_algorithms_enabled() and "deterministic" in self.inputs:
            values[self.inputs.index("deterministic")] = True
        return super().gradients(operator, values, rest)

    def _schema(self) -> list[str]:
        return [*super()._schema(), "int wanted"]

    def _plan_outputs(self) -> None:
        if not self.outputs:
            raise ArgumentError(f"{self.name}: no input is a tensor of floats")
        self._bits = {name: 1 << i for i, name in enumerate(self.outputs)}
        self._always_wanted = sum(
            bit for name, bit in self._bits.items() if not self._parameters[name]["is_optional"]
        )
        self._models = {x: self.inputs.index(x.removeprefix("grad_")) for x in self.outputs}

    def _written(self, wanted: int) -> list[str]:
        return [name for name, bit in self._bits.items() if wanted & bit]

    def _allocate(self, *values: Any) -> list[torch.Tensor]:
        return list(self._empty_gradients(values).values())

    def _empty_gradients(self, values: Sequence[Any]) -> dict[str, torch.Tensor]:
        models = {name: values[self._models[name]] for name in self._written(values[-1])}
        # A gradient that is laid out as its input passes back through views with no copy.
        return {
            name: _empty_in_order_of(x, x.shape, x.dtype)
            if name in self.ranked
            else x.new_empty(size=x.shape)
            for name, x in models.items()
        }

    def _prepare(self, *values: Any) -> Launch:
        results = self._empty_gradients(values)
        named = dict(zip(self.inputs, values, strict=False), **results)
        return Launch(self._kernel, named, tuple(results.values()))
