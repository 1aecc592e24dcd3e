"""Kiln's optimizers as values of `TrainingArguments.optim`, which transformers has no hook for."""

import ast
import contextlib
import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from kiln._errors import ArgumentError
from kiln.torch._adamw import AdamW
from kiln.torch._eight_bit import AdamW8bit, Lion8bit
from kiln.torch._lion import Lion
from kiln.torch._schedule_free import AdamWScheduleFree

_OPTIMIZERS: dict[str, type] = {
    "kiln_adamw": AdamW,
    "kiln_adamw_8bit": AdamW8bit,
    "kiln_lion": Lion,
    "kiln_lion_8bit": Lion8bit,
    "kiln_schedule_free_adamw": AdamWScheduleFree,
}


def _is_ours(name: object) -> bool:
    if not (isinstance(name, str) and name.startswith("kiln")):
        return False
    if name not in _OPTIMIZERS:
        raise ArgumentError(f"optim: Kiln has no {name!r}; it has {', '.join(_OPTIMIZERS)}")
    return True


def register_names(module: ModuleType) -> None:
    """A name stays a string, so that saved arguments load without Kiln."""
    arguments = module.TrainingArguments
    finish, choose = arguments.__post_init__, arguments.set_optimizer

    @functools.wraps(finish)
    def finished(self: Any) -> None:
        name = self.optim
        self.optim = "adamw_torch" if _is_ours(name) else name
        finish(self)
        if _is_ours(name):
            self.optim = name

    @functools.wraps(choose)
    def chosen(self: Any, name: Any = "adamw_torch", *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(name):
            return choose(self, name, *args, **kwargs)
        choose(self, "adamw_torch", *args, **kwargs).optim = name
        return self

    arguments.__post_init__, arguments.set_optimizer = finished, chosen


def register_choices(module: ModuleType) -> None:
    """For `--optim` on a command line."""
    parser = module.HfArgumentParser
    make = parser.__init__

    @functools.wraps(make)
    def made(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        for action in self._actions:
            if action.dest == "optim" and "adamw_torch" in (action.choices or ()):
                action.choices = [*action.choices, *_OPTIMIZERS]

    parser.__init__ = made


def _value_of(name: str, text: str) -> Any:
    if isinstance(dtype := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        return dtype
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.capitalize())
    raise ArgumentError(
        f"optim_args: '{name}' must be a number, a bool or a dtype, but is {text!r}"
    )


def _options(args: Any) -> dict[str, Any]:
    known = inspect.signature(_OPTIMIZERS[args.optim]).parameters
    options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    if "eps" in known:
        options["eps"] = args.adam_epsilon
    # transformers also takes a share of the steps, which only its scheduler can use.
    if "warmup_steps" in known and args.warmup_steps >= 1:
        options["warmup_steps"] = args.warmup_steps
    for item in filter(str.strip, (args.optim_args or "").split(",")):
        name, _, text = (part.strip() for part in item.partition("="))
        if name not in known:
            raise ArgumentError(f"optim_args: {args.optim} has no option {name!r}")
        options[name] = _value_of(name, text)
    return options


def register_classes(module: ModuleType) -> None:
    find = module.Trainer.get_optimizer_cls_and_kwargs

    @functools.wraps(find)
    def found(args: Any, model: Any = None) -> Any:
        if not _is_ours(args.optim):
            return find(args, model)
        return _OPTIMIZERS[args.optim], _options(args)

    module.Trainer.get_optimizer_cls_and_kwargs = staticmethod(found)
