"""What a model's code expects of an attention function, which transformers does not declare."""

import functools
import inspect
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch

from kiln._errors import ArgumentError

NAME = 'attn_implementation="kiln"'

# The string, except as a default, an argument or a part of a message.
_NAMES_SDPA = re.compile(r"""(?<!str = )(?<!attn_implementation=)(?<!`)["']sdpa["']""")
_CHOOSES_A_CLASS = re.compile(r"_CLASSES\[(self\.)?config\._attn_implementation\]")


@dataclass(frozen=True)
class Traits:
    """Of every model built so far from one class of config, which is all that a mask is told."""

    # It does something for "sdpa" alone, or is not meant for its masks at all.
    needs_eager_masks: bool
    # Every attention layer says that it is causal, so a causal mask can go without saying.
    is_causal: bool
    # The inputs of its modules, which `**kwargs` may carry to an attention function.
    inputs: frozenset[str]
    # The keywords that its own eager attention reads.
    used: frozenset[str]


_traits: dict[type, Traits] = {}


def traits_of(config: object) -> Traits | None:
    return _traits.get(type(config))


@functools.cache
def _source(module: str) -> str | None:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return None


def _is_model_code(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    if package == "transformers":
        return cls.__module__.startswith("transformers.models.")
    return package not in ("torch", "kiln") and issubclass(cls, torch.nn.Module)


@functools.cache
def _names_sdpa(module: str) -> bool:
    source = _source(module)
    return source is None or _NAMES_SDPA.search(source) is not None


def _parameters(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) if code else set()


@functools.cache
def _keywords_of_eager(module: str) -> frozenset[str]:
    """The parameters of its eager functions, and their strings, which may be keys of `kwargs`."""
    names: set[str] = set()
    for name, value in list(vars(sys.modules.get(module, object)).items()):
        if "eager" in name and inspect.isfunction(value):
            names |= _parameters(value)
            names |= {x for x in inspect.unwrap(value).__code__.co_consts if isinstance(x, str)}
    return frozenset(names)


@functools.cache
def _attends(cls: Any) -> bool:
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def study(model: torch.nn.Module) -> None:
    layers: dict[type, list[bool]] = {}
    for module in model.modules():
        if hasattr(module, "config"):
            flags = layers.setdefault(type(module.config), [])
            if hasattr(module, "is_causal") or _attends(type(module)):  # type: ignore[arg-type]
                flags.append(getattr(module, "is_causal", None) is True)
    classes = {c for cls in set(map(type, model.modules())) for c in cls.__mro__}
    classes = set(filter(_is_model_code, classes))
    modules = {cls.__module__ for cls in classes}
    is_eager = any(map(_names_sdpa, modules)) or not getattr(model, "_supports_sdpa", False)
    inputs = frozenset(name for cls in classes for name in _parameters(vars(cls).get("forward")))
    used = frozenset(name for module in modules for name in _keywords_of_eager(module))
    for config, flags in layers.items():
        # A model that is not yet built, or that only holds others, says nothing about causality.
        known = _traits.get(config)
        if known is not None:
            _traits[config] = Traits(
                is_eager or known.needs_eager_masks,
                all(flags) and known.is_causal,
                inputs | known.inputs,
                used | known.used,
            )
        elif flags or next(model.children(), None) is not None:
            _traits[config] = Traits(is_eager, bool(flags) and all(flags), inputs, used)


def require_support(model: Any) -> None:
    """Refuses a model that would not call Kiln, or whose attention is more than Kiln is told."""
    # These tests read a class's source, and can be trusted only on transformers' own.
    classes: list[Any] = [
        cls
        for cls in type(model).__mro__
        if cls.__module__.startswith("transformers.models.")
        and hasattr(cls, "_can_set_attn_implementation")
    ]
    source = "".join(_source(cls.__module__) or "" for cls in classes)
    if _CHOOSES_A_CLASS.search(source) or not all(
        c._can_set_attn_implementation() for c in classes
    ):
        why = "has attention code of its own"
    # Some models disown "sdpa" only because it has no softcap.
    elif not model._supports_sdpa and "softcap=" not in source:
        why = 'does not support "sdpa"'
    else:
        return
    raise ArgumentError(
        f'{NAME} cannot run {type(model).__name__}, which {why}; use "eager" for it'
    )
