"""A kernel as torch wants an operator: it makes its outputs, and writes nothing else."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.torch._operator import Operator, Rules
from kiln.torch._scalars import integer, real

if TYPE_CHECKING:
    from kiln._core import Kernel, Parameter

_DTYPES = {
    "bool": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}


def _schema_type(parameter: Parameter) -> str:
    if parameter["is_tensor"]:
        return "Tensor"
    if parameter["type"] == "bool":
        return "bool"
    return "float" if _DTYPES[parameter["type"]].is_floating_point else "SymInt"


class Functional:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._parameters = {parameter["name"]: parameter for parameter in kernel._parameters}
        self.name = kernel._name
        self.tensors = {name for name, p in self._parameters.items() if p["is_tensor"]}
        self.inputs = [name for name, p in self._parameters.items() if not p["is_written"]]
        self.outputs = [name for name, p in self._parameters.items() if p["is_written"]]
        self._types = {name: _schema_type(self._parameters[name]) for name in self.inputs}
        self._check_outputs()

    def register(self, caller: str, name: str, **rules: Any) -> Operator:
        """An operator that takes what `ordered` gives, and returns a list of the outputs."""
        schema = f"({', '.join(self._schema())}) -> Tensor[]"
        return Operator(caller, name, schema, self._run, Rules(empty=self._allocate, **rules))

    def ordered(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A call's arguments, one for each input and of the operator's types."""
        if len(args) > len(self.inputs):
            raise self._refusal(f"takes at most {len(self.inputs)} arguments, but got {len(args)}")
        for name in kwargs:
            if name not in self.inputs[len(args) :]:
                problem = "is given twice" if name in self.inputs else "is unknown"
                raise self._refusal(
                    f"argument '{name}' {problem}; the inputs are {', '.join(self.inputs)}"
                )
        values = [*args, *(kwargs.get(name) for name in self.inputs[len(args) :])]
        return [self._converted(name, values[i]) for i, name in enumerate(self.inputs)]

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

    def _check_outputs(self) -> None:
        required = [self._parameters[name] for name in self.inputs if name in self.tensors]
        required = [parameter for parameter in required if not parameter["is_optional"]]
        if not required or not self.outputs:
            raise self._refusal(
                "an operator needs an `out` tensor, and a tensor that every call gives"
            )
        known = {*_DTYPES, *(key for p in required for key in (p["type"], *p["axes"]) if key)}
        for name in self.outputs:
            output = self._parameters[name]
            if output["is_read"]:
                raise self._refusal(
                    f"'{name}' is `inout`, but an operator changes no input; make it `out`"
                )
            for key in (output["type"], *output["axes"]):
                if not isinstance(key, int) and key not in known:
                    raise self._refusal(f"the inputs do not decide the dtype and shape of '{name}'")

    # In Python, because under torch.compile the sizes are symbols.
    def _allocate(self, *values: Any) -> list[torch.Tensor]:
        dtypes = dict(_DTYPES)
        sizes: dict[object, list[int]] = {}
        tensors = [
            pair
            for pair in zip(self.inputs, values, strict=True)
            if isinstance(pair[1], torch.Tensor)
        ]
        for name, tensor in tensors:
            parameter = self._parameters[name]
            dtypes.setdefault(parameter["type"], tensor.dtype)
            parts = [list(tensor.shape)] if parameter["is_erased"] else [[n] for n in tensor.shape]
            if len(parts) != len(parameter["axes"]):
                raise self._refusal(
                    f"argument '{name}' must have rank {len(parameter['axes'])}, "
                    f"but has shape {list(tensor.shape)}"
                )
            sizes = dict(zip(parameter["axes"], parts, strict=True)) | sizes
        results = []
        for output in (self._parameters[name] for name in self.outputs):
            parts = [[axis] if isinstance(axis, int) else sizes[axis] for axis in output["axes"]]
            shape = [size for part in parts for size in part]
            results.append(tensors[0][1].new_empty(shape, dtype=dtypes[output["type"]]))
        return results

    def _run(self, *values: Any) -> list[torch.Tensor]:
        results = self._allocate(*values)
        self._kernel(**dict(zip(self.inputs + self.outputs, [*values, *results], strict=True)))
        return results

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.name}: {problem}")


class Backward(Functional):
    """A kernel that writes `grad_x` for inputs `x`."""

    def gradients(
        self, operator: Operator, values: dict[str, Any], needed: list[str]
    ) -> dict[str, torch.Tensor]:
        """Those outputs, at least, that `needed` names."""
        return dict(zip(self.outputs, operator(*self.ordered((), values)), strict=True))


class DerivedBackward(Backward):
    """The compiler's, which writes only the gradients that it is asked for.

    Its operator's last argument has a bit for each of them.
    """

    def __init__(self, forward: Kernel) -> None:
        super().__init__(forward._derivative())
        self.name = forward._name

    def gradients(
        self, operator: Operator, values: dict[str, Any], needed: list[str]
    ) -> dict[str, torch.Tensor]:
        if torch.are_deterministic_algorithms_enabled():
            values = values | {"deterministic": True}
        wanted = sum(
            1 << i
            for i, name in enumerate(self.outputs)
            if name in needed or not self._parameters[name]["is_optional"]
        )
        results = operator(*self.ordered((), values), wanted)
        return dict(zip(self._written(wanted), results, strict=True))

    def _schema(self) -> list[str]:
        return [*super()._schema(), "int wanted"]

    def _check_outputs(self) -> None:
        if not self.outputs:
            raise ArgumentError(f"{self.name}: no input is a tensor of floats")

    def _written(self, wanted: int) -> list[str]:
        return [name for i, name in enumerate(self.outputs) if wanted >> i & 1]

    def _allocate(self, *values: Any) -> list[torch.Tensor]:
        inputs = dict(zip(self.inputs, values, strict=False))
        models = (inputs[name.removeprefix("grad_")] for name in self._written(values[-1]))
        return [x.new_empty(x.shape) for x in models]

    def _run(self, *values: Any) -> list[torch.Tensor]:
        results = self._allocate(*values)
        names = self.inputs + self._written(values[-1])
        self._kernel(**dict(zip(names, [*values[:-1], *results], strict=True)))
        return results
