"""Optimizer rules with optax's names and arguments. Any nesting of them becomes one kernel.

    rule = apply_if_finite(MultiSteps(chain(clip_by_global_norm(1.0), adamw(1e-3)), 4), 5)

Give a rule to kiln.torch.Optimizer or kiln.jax.transform. Importing this loads neither framework.
"""

import math as _math
import sys as _sys
from collections.abc import Callable as _Callable
from collections.abc import Mapping as _Mapping
from typing import Any as _Any

from kiln._errors import ArgumentError as _ArgumentError
from kiln.optim._members import Labels as _Labels
from kiln.optim._members import MuonDimensionNumbers
from kiln.optim._newton_schulz import steps_of as _newton_schulz_steps
from kiln.optim._rule import Rule as _Rule
from kiln.optim._rule import Schedule as _Schedule
from kiln.optim._rule import refusing_as as _refusing_as

__all__ = [
    "MultiSteps",
    "MuonDimensionNumbers",
    "adafactor",
    "adam",
    "adamw",
    "apply_if_finite",
    "chain",
    "clip_by_global_norm",
    "cosine_decay_schedule",
    "custom",
    "ema",
    "lamb",
    "linear_schedule",
    "lion",
    "multi_transform",
    "muon",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "set_to_zero",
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


def lamb(
    learning_rate: _Scalar,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: _Scalar = 0.0,
    mask: object = None,
) -> _Rule:
    return _Rule("lamb", locals())


def adafactor(
    learning_rate: _Scalar | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: float | None = 1.0,
    momentum: float | None = None,
    dtype_momentum: object = "float32",
    weight_decay_rate: _Scalar | None = None,
    eps: float = 1e-30,
    factored: bool = True,
    weight_decay_mask: object = None,
) -> _Rule:
    settings = {
        "learning_rate": 1 if learning_rate is None else learning_rate,
        "min_dim_size_to_factor": min_dim_size_to_factor if factored else _math.inf,
        "decay_rate": decay_rate,
        "decay_offset": decay_offset,
        "multiply_by_parameter_scale": multiply_by_parameter_scale,
        "clipping_threshold": _math.inf if clipping_threshold is None else clipping_threshold,
        "momentum": 0 if momentum is None else momentum,
        "momentum_dtype": dtype_momentum,
        "weight_decay": 0 if weight_decay_rate is None else weight_decay_rate,
        "eps": eps,
        "mask": weight_decay_mask,
    }
    with _refusing_as(
        "adafactor", momentum_dtype="dtype_momentum", weight_decay="weight_decay_rate"
    ):
        return _Rule("adafactor", settings)


def muon(
    learning_rate: _Scalar,
    ns_coeffs: _Any = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    beta: float = 0.95,
    eps: float = 1e-8,
    weight_decay: _Scalar = 0.0,
    weight_decay_mask: object = None,
    mu_dtype: object = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: float = 0.9,
    adam_b2: float = 0.999,
    adam_eps_root: float = 0.0,
    adam_weight_decay: _Scalar = 0.0,
    adam_learning_rate: _Scalar | None = None,
    muon_weight_dimension_numbers: object = None,
    consistent_rms: float | None = None,
) -> _Rule:
    """Matrices take Muon's steps, and the other parameters AdamW's.

    `muon_weight_dimension_numbers` is laid out as a mask is, with None for those that take AdamW's.
    """
    if preconditioning != "frobenius":
        raise _ArgumentError(
            f"muon: argument 'preconditioning' must be 'frobenius', but got {preconditioning!r}"
        )
    steps = _newton_schulz_steps(ns_coeffs, ns_steps)
    settings = {
        "learning_rate": learning_rate,
        "beta": beta,
        "eps": eps,
        "weight_decay": weight_decay,
    }
    settings |= {
        "nesterov": nesterov,
        "adaptive": adaptive,
        "consistent_rms": 0 if consistent_rms is None else consistent_rms,
    }
    own = _Rule("muon", settings | steps | {"mask": weight_decay_mask, "mu_dtype": mu_dtype})
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    prefixed = ("learning_rate", "b1", "b2", "eps_root", "weight_decay")
    with _refusing_as("muon", **{name: f"adam_{name}" for name in prefixed}):
        others = adamw(
            rate,
            adam_b1,
            adam_b2,
            eps,
            adam_eps_root,
            mu_dtype,
            adam_weight_decay,
            nesterov=nesterov,
        )
    axes = muon_weight_dimension_numbers
    labels = {} if axes is None else {"labels": _Labels(None, axes)}
    return _Rule("multi_transform", labels, [others, own])


def ema(decay: float, debias: bool = True, accumulator_dtype: object = None) -> _Rule:
    return _Rule("ema", locals())


def set_to_zero() -> _Rule:
    return _Rule("set_to_zero", {})


def custom(text: str, /, **hyperparameters: _Scalar | bool) -> _Rule:
    """The rule that the last function in `text` defines, in the kernel language."""
    return _Rule("custom", hyperparameters, [text])


def clip_by_global_norm(max_norm: float) -> _Rule:
    return _Rule("clip_by_global_norm", locals())


def chain(*args: _Rule) -> _Rule:
    return _Rule("chain", {}, args)


def multi_transform(transforms: _Mapping[_Any, _Rule], param_labels: object) -> _Rule:
    """`param_labels` has a key of `transforms` for each parameter, and is laid out as a mask is."""
    if not isinstance(transforms, _Mapping):
        raise _ArgumentError("multi_transform: argument 'transforms' must be a dict of rules")
    # The names of state follow this order, so they must not depend on the dict's.
    keys = tuple(sorted(transforms, key=str))
    labels = {"labels": _Labels(keys, param_labels)}
    return _Rule("multi_transform", labels, [transforms[key] for key in keys])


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


def _warmed_up(learning_rate: _Any, steps: int | None) -> _Any:
    if steps is None:
        return learning_rate
    if isinstance(steps, int | float) and steps <= 0:
        # In optax the rate then stays at 0.
        raise _ArgumentError(
            f"warm-up: argument 'warmup_steps' must be positive or None, but got {steps}"
        )
    return warmup_constant_schedule(0, learning_rate, steps)


def schedule_free_sgd(
    learning_rate: _Scalar = 1.0,
    warmup_steps: int | None = None,
    b1: float = 0.9,
    weight_decay: float | None = None,
    weight_lr_power: float = 2.0,
    state_dtype: object = None,
) -> _Rule:
    with _refusing_as("schedule_free_sgd", peak_value="learning_rate"):
        rate = _warmed_up(learning_rate, warmup_steps)
        base = sgd(rate)
        if weight_decay is not None:
            base = chain(_Rule("add_decayed_weights", {"weight_decay": weight_decay}), base)
        return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


def schedule_free_adamw(
    learning_rate: _Scalar = 0.0025,
    warmup_steps: int | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    weight_lr_power: float = 2.0,
    state_dtype: object = None,
) -> _Rule:
    with _refusing_as("schedule_free_adamw", peak_value="learning_rate"):
        rate = _warmed_up(learning_rate, warmup_steps)
        base = adamw(rate, 0, b2, eps, weight_decay=weight_decay)
        return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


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
