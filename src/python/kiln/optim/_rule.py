"""Rules as Python holds them. src/optim checks them and writes their kernels."""

import functools
import numbers
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import kiln
from kiln import _core
from kiln._errors import ArgumentError
from kiln._frameworks import describe

# Kiln's names for the dtypes of state, and those that torch, JAX and NumPy share.
DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "i32": "int32", "bool": "bool"}


class State(NamedTuple):
    name: str
    is_scalar: bool
    dtype: str  # Empty where the rule names none.
    initial: float
    starts_as_parameter: bool
    is_accumulator: bool


class Input(NamedTuple):
    name: str
    kind: str  # "number", "member_number", "mask" or "schedule".
    setting: str
    value: Any  # The user's own object, for a mask or a schedule.
    counter: str


class Stage(NamedTuple):
    text: str
    kernel: _core.Kernel
    parameters: frozenset[str]


class Program(NamedTuple):
    """See src/optim/compose.hpp."""

    stages: list[Stage]
    state: list[State]
    inputs: list[Input]
    sums: list[int]


@functools.lru_cache(maxsize=64)
def parsed(text: str) -> Stage:
    kernel = kiln.parse(text)
    return Stage(text, kernel, frozenset(parameter["name"] for parameter in kernel._parameters))


def float_dtype(caller: str, name: str, dtype: object) -> str:
    """Kiln's name for a dtype of torch, JAX or NumPy, or for a string such as "bfloat16"."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    for ours in ("f32", "bf16", "f16"):
        if text in (ours, DTYPES[ours]):
            return ours
    raise ArgumentError(
        f"{caller}: argument '{name}' must be float32, bfloat16 or float16, but got {text}"
    )


def mask_value(caller: str, flag: Any) -> float:
    value = flag.item() if getattr(flag, "ndim", None) == 0 and not _is_traced(flag) else flag
    if not isinstance(value, numbers.Real) or value not in (0, 1):
        raise ArgumentError(f"{caller}: argument 'mask' must hold bools, but has {describe(flag)}")
    return float(value)


def _is_traced(value: object) -> bool:
    """Whoever holds a tracer has imported JAX."""
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


class _Description:
    """A call to one of kiln.optim's functions, which has been checked."""

    def __init__(self, name: str, settings: dict[str, Any], inner: Sequence[Any] = ()) -> None:
        self._name, self._inner = name, tuple(inner)
        self._settings = {
            key: value
            for key, value in settings.items()
            if value is not None or not (key == "mask" or self._is_dtype(key))
        }
        # The masks and the user's own schedules, by the numbers that C++ knows them by.
        self._supplied: dict[int, object] = {}
        self._node = _core.make_node(
            name,
            {key: self._translate(key, value) for key, value in self._settings.items()},
            [self._adopt(rule) for rule in self._inner],
        )

    def _is_dtype(self, name: str) -> bool:
        return self._name != "custom" and name.endswith("_dtype")

    def _translate(self, name: str, value: Any) -> object:
        if self._is_dtype(name):
            return float_dtype(self._name, name, value)
        if name == "mask" or callable(value):
            self._supplied[id(value)] = value
            return id(value)
        if isinstance(value, _Description):
            return value._node
        is_array = getattr(value, "ndim", None) == 0 and hasattr(value, "item")
        if is_array and _is_traced(value):
            raise ArgumentError(
                f"{self._name}: argument '{name}' has no value yet; pass a traced learning rate "
                "or weight decay as a schedule, as in `lambda count: rate`"
            )
        number = value.item() if is_array else value
        if not isinstance(number, numbers.Real):
            raise ArgumentError(
                f"{self._name}: argument '{name}' must be a scalar, but got {describe(value)}"
            )
        return number if isinstance(number, bool) else float(number)

    def _given(self, name: str) -> Iterator[object]:
        """The user's own objects for the argument `name`, here and in the rules inside."""
        if name in self._settings:
            yield self._settings[name]
        for rule in self._inner:
            if isinstance(rule, _Description):
                yield from rule._given(name)

    def _adopt(self, rule: object) -> _core.Node | str:
        if self._name == "custom" and isinstance(rule, str):
            return rule
        if self._name == "custom" or not isinstance(rule, _Description):
            wanted = "kernel text" if self._name == "custom" else "rules from kiln.optim"
            raise ArgumentError(f"{self._name}: it takes {wanted}, but got {describe(rule)}")
        self._supplied |= rule._supplied
        return rule._node

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._name, self._settings, self._inner)

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in self._settings.items())
        return f"{self._name}({', '.join([*map(repr, self._inner), *settings])})"


class Schedule(_Description):
    """A number that depends on how many steps a rule has taken. The kernel works it out."""


class Rule(_Description):
    """Turns gradients into updates. Give it to kiln.torch.Optimizer or kiln.jax.transform."""

    @functools.cached_property
    def _programs(self) -> dict[tuple[bool, bool, bool], Program]:
        return {}

    def _program(self, *, gives_updates: bool, is_sharded: bool, is_stochastic: bool) -> Program:
        usage = (gives_updates, is_sharded, is_stochastic)
        if usage not in self._programs:
            texts, state, inputs, sums = _core.compose(self._node, *usage)
            self._programs[usage] = Program(
                [parsed(text) for text in texts],
                [State(*fields) for fields in state],
                [self._resolve(Input(*fields)) for fields in inputs],
                sums,
            )
        return self._programs[usage]

    def _resolve(self, given: Input) -> Input:
        if given.kind in ("mask", "schedule"):
            return given._replace(value=self._supplied[given.value])
        return given


def require_rule(caller: str, rule: object) -> None:
    if not isinstance(rule, Rule):
        raise ArgumentError(
            f"{caller}: argument 'rule' must be a rule from kiln.optim, but got {describe(rule)}"
        )
