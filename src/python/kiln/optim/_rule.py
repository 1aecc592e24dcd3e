"""Rules as Python holds them. src/optim checks them and writes their kernels."""

import contextlib
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import kiln
from kiln import _core
from kiln._errors import ArgumentError
from kiln._frameworks import describe
from kiln.optim._members import Label, Labels, Member

# Kiln's names for the dtypes of state, and those that torch, JAX and NumPy share.
FLOATS = {"f64": "float64", "f32": "float32", "bf16": "bfloat16", "f16": "float16"}
CODES = {"i8": "int8", "u8": "uint8"}
DTYPES = FLOATS | CODES | {"i16": "int16", "i32": "int32", "bool": "bool"}

# src/optim/layout.hpp explains the fields of the next three.


class Usage(NamedTuple):
    gives_updates: bool = False
    is_sharded: bool = False
    rounds_stochastically: bool = False
    is_wide: bool = False
    has_narrow_state: bool = False
    has_groups: bool = False
    keeps_idle_state: bool = False
    has_master_weights: bool = False
    has_coded_state: bool = False


class State(NamedTuple):
    name: str
    shape: str
    role: str
    dtype: str  # Empty where the rule names none.
    # From the parameter's, and `state_dtype` or "". Empty if such a parameter lacks this state.
    dtype_for: Callable[[str, str], str]
    initial: float
    counter: str
    is_optional: bool = False


class Input(NamedTuple):
    name: str
    kind: str  # One of that file's, or "deferred".
    setting: str
    value: Any  # The user's own object, for the kinds in `_SUPPLIED`.
    counter: str
    # An optimizer that 0.1 pickled whole has inputs without these.
    group_key: str = ""
    range: tuple[str, float, float] = ("", 0, 0)
    is_scale: bool = False


_SUPPLIED = ("mask", "labels", "schedule", "deferred")


class Stage(NamedTuple):
    kernel: _core.Kernel
    parameters: frozenset[str]


class Iteration(NamedTuple):
    name: str
    after_pass: int
    stage: Stage


class Program(NamedTuple):
    """See src/optim/compose.hpp."""

    stages: list[Stage]
    state: list[State]
    inputs: list[Input]
    sums: list[int]
    group: dict[str, float]
    # The pass that writes each.
    partials: dict[str, int]
    iterations: list[Iteration]
    lay_out_member: Callable[..., tuple[Any, ...]]

    @property
    def tensors(self) -> list[State]:
        return [entry for entry in self.state if entry.shape in ("tensor", "vector")]

    def member(
        self,
        dtype: str,
        shape: Sequence[int],
        local_size: int,
        state_dtype: str,
        labels: dict[str, Label],
    ) -> Member:
        return Member(*self.lay_out_member(dtype, shape, local_size, state_dtype, labels))


@functools.lru_cache(maxsize=64)
def parsed(text: str) -> Stage:
    kernel = kiln.parse(text)
    return Stage(kernel, frozenset(parameter["name"] for parameter in kernel._parameters))


def float_dtype(caller: str, name: str, dtype: object) -> str:
    """Kiln's name for a dtype of torch, JAX or NumPy, or for a string such as "bfloat16"."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    for ours, theirs in FLOATS.items():
        if text in (ours, theirs):
            return ours
    raise ArgumentError(
        f"{caller}: argument '{name}' must be float64, float32, bfloat16 or float16, but got {text}"
    )


def state_dtype_name(caller: str, dtype: object) -> str:
    """As `float_dtype`, but it may also be None, or 8 bits."""
    text = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    coded = [ours for ours, theirs in CODES.items() if text in (ours, theirs)]
    return "" if dtype is None else coded[0] if coded else float_dtype(caller, "state_dtype", dtype)


def mask_value(caller: str, flag: Any) -> float:
    value = flag.item() if getattr(flag, "ndim", None) == 0 and not _is_traced(flag) else flag
    if not isinstance(value, numbers.Real) or value not in (0, 1):
        raise ArgumentError(f"{caller}: argument 'mask' must hold bools, but has {describe(flag)}")
    return float(value)


def _is_traced(value: object) -> bool:
    """Whoever holds a tracer has imported JAX."""
    return isinstance(value, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def _is_deferred(name: str, value: Any) -> bool:
    """A JAX array may be traced in a later call, so a momentum of 0 must not drop its state."""
    is_jax = isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))
    return _is_traced(value) or (is_jax and name in ("b1", "momentum") and bool(value == 0))


class _Description:
    """A call to one of kiln.optim's functions, which has been checked."""

    def __init__(self, name: str, settings: dict[str, Any], inner: Sequence[Any] = ()) -> None:
        self._name, self._inner = name, tuple(inner)
        self._settings = {
            key: value
            for key, value in settings.items()
            if value is not None or not (key == "mask" or self._is_dtype(key))
        }
        # The masks, traced numbers and user's schedules, by the numbers that C++ knows them by.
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
        if (self._name, name) == ("muon", "ns_coeffs"):
            return list(value)
        if name == "mask" or callable(value) or isinstance(value, Labels):
            self._supplied[id(value)] = value
            return id(value)
        if isinstance(value, _Description):
            self._supplied |= value._supplied
            return value._node
        is_array = getattr(value, "ndim", None) == 0 and hasattr(value, "item")
        if is_array and _is_deferred(name, value):
            self._supplied[id(value)] = value
            return (id(value),)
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
    def _programs(self) -> dict[Usage, Program]:
        return {}

    def _program(self, usage: Usage) -> Program:
        if usage not in self._programs:
            texts, state, inputs, sums, group, partials, iterations, member = _core.compose(
                self._node, usage._asdict()
            )
            self._programs[usage] = Program(
                [parsed(text) for text in texts],
                [State(*fields) for fields in state],
                [self._resolve(Input(*fields)) for fields in inputs],
                sums,
                group,
                partials,
                [Iteration(name, number, parsed(text)) for name, number, text in iterations],
                member,
            )
        return self._programs[usage]

    def _resolve(self, given: Input) -> Input:
        if given.kind in _SUPPLIED:
            return given._replace(value=self._supplied[given.value])
        return given


@contextlib.contextmanager
def refusing_as(caller: str, **arguments: str) -> Iterator[None]:
    """For a function that is made of other rules. It gives its own name for each of theirs."""
    try:
        yield
    except ArgumentError as error:
        problem = str(error).partition(": ")[2]
        for theirs, own in arguments.items():
            problem = problem.replace(f"argument '{theirs}'", f"argument '{own}'")
        error.args = (f"{caller}: {problem}",)
        raise


def require_rule(caller: str, rule: object) -> None:
    if not isinstance(rule, Rule):
        raise ArgumentError(
            f"{caller}: argument 'rule' must be a rule from kiln.optim, but got {describe(rule)}"
        )
