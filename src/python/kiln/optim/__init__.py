"""Optimizer rules with optax's names and arguments. Any nesting of them becomes one kernel.

    rule = apply_if_finite(MultiSteps(chain(clip_by_global_norm(1.0), adamw(1e-3)), 4), 5)

Give a rule to kiln.torch.Optimizer or kiln.jax.transform. Importing this loads neither framework.
"""

import sys as _sys
from collections.abc import Callable as _Callable
from typing import Any as _Any

from kiln._errors import ArgumentError as _ArgumentError
from kiln.optim._rule import Rule as _Rule
from kiln.optim._rule import Schedule as _Schedule

__all__ = [
    "MultiSteps",
    "adam",
    "adamw",
    "apply_if_finite",
    "chain",
    "clip_by_global_norm",
    "cosine_decay_schedule",
    "custom",
    "linear_schedule",
    "lion",
    "schedule_free",
    "schedule_free_eval_params",
    "sgd",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
]

# A function is given the count as a 0-d int32 array of the framework, on the parameters' device.
_Scalar = float | _Schedule | _Callable[[_Any], _Any]


class _AtLeast(str):
    """A default dtype, which float64 parameters widen."""


_FLOAT32 = _AtLeast("float32")

# In each function, `locals()` is the arguments by name.


def sgd(
    learning_rate: _Scalar,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: object = None,
) -> _Rule:
    return _Rule("sgd", locals() | {"momentum": 0 if momentum is None else momentum})


def adam(
    learning_rate: _Scalar,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: object = None,
    *,
    nesterov: bool = False,
) -> _Rule:
    return _Rule("adam", locals())


def adamw(
    learning_rate: _Scalar,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: object = None,
    weight_decay: _Scalar = 1e-4,
    mask: object = None,
    *,
    nesterov: bool = False,
) -> _Rule:
    """`mask` says which parameters decay: bools laid out as they are, or a function of them."""
    return _Rule("adamw", locals())


def lion(
    learning_rate: _Scalar,
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: object = None,
    weight_decay: _Scalar = 1e-3,
    mask: object = None,
) -> _Rule:
    return _Rule("lion", locals())


def custom(text: str, /, **hyperparameters: _Scalar | bool) -> _Rule:
    """The rule that the last function in `text` defines, in the kernel language."""
    return _Rule("custom", hyperparameters, [text])


def clip_by_global_norm(max_norm: float) -> _Rule:
    return _Rule("clip_by_global_norm", locals())


def chain(*args: _Rule) -> _Rule:
    return _Rule("chain", {}, args)


def schedule_free(
    base_optimizer: _Rule,
    learning_rate: _Scalar,
    b1: float = 0.9,
    weight_lr_power: float = 2.0,
    state_dtype: object = None,
) -> _Rule:
    """`learning_rate` only weighs the average. The base applies its own, and needs no momentum."""
    settings = dict(locals())
    return _Rule("schedule_free", settings, [settings.pop("base_optimizer")])


def MultiSteps(
    opt: _Rule,
    every_k_schedule: _Scalar,
    use_grad_mean: bool = True,
    should_skip_update_fn: object = None,
    accumulator_dtype: object = _FLOAT32,
) -> _Rule:
    """`should_skip_update_fn` may be optax's `skip_not_finite`, or None."""
    settings = dict(locals())
    del settings["should_skip_update_fn"]
    if accumulator_dtype is _FLOAT32:
        settings["least_dtype"] = str(settings.pop("accumulator_dtype"))
    rule = _Rule("MultiSteps", settings, [settings.pop("opt")])
    if should_skip_update_fn is None:
        return rule
    if should_skip_update_fn is not getattr(_sys.modules.get("optax"), "skip_not_finite", None):
        raise _ArgumentError(
            "MultiSteps: argument 'should_skip_update_fn' must be None or optax.skip_not_finite, "
            "since a kernel cannot call Python; apply_if_finite skips too"
        )
    return apply_if_finite(rule, 2**31)


def apply_if_finite(inner: _Rule, max_consecutive_errors: int) -> _Rule:
    return _Rule("apply_if_finite", {"max_consecutive_errors": max_consecutive_errors}, [inner])


def schedule_free_eval_params(state: _Any, params: _Any) -> _Any:
    """New arrays that hold the parameters to evaluate.

    In JAX, `state` is the optimizer's, however it is wrapped. In torch it is the optimizer itself,
    and `params` are any of its parameters.
    """
    if hasattr(state, "_eval_params"):
        return state._eval_params(params)
    if "kiln.jax" not in _sys.modules:
        raise _ArgumentError(
            "schedule_free_eval_params: argument 'state' must be a kiln.torch.Optimizer, or the "
            "state of a kiln.jax.transform"
        )
    return _sys.modules["kiln.jax"]._transform.eval_params(state, params)


def linear_schedule(
    init_value: float, end_value: float, transition_steps: float, transition_begin: float = 0
) -> _Schedule:
    return _Schedule("linear_schedule", locals())


def warmup_constant_schedule(
    init_value: float, peak_value: float, warmup_steps: float
) -> _Schedule:
    return _Schedule("warmup_constant_schedule", locals())


def cosine_decay_schedule(
    init_value: float, decay_steps: float, alpha: float = 0.0, exponent: float = 1.0
) -> _Schedule:
    return _Schedule("cosine_decay_schedule", locals())


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: float,
    decay_steps: float,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> _Schedule:
    return _Schedule("warmup_cosine_decay_schedule", locals())
