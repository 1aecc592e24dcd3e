"""Short runs of composed rules, whose checkpoints each release leaves in tests/compatibility.

Run this file with a folder's name to save them. With each go the weights three steps later.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import kiln.torch
from kiln import optim

RMSPROP = """
import optim

fn rmsprop(gradient: f32, step: i64, nu: f32, learning_rate: f64, decay: f64) -> (f32, f32) {
  let mean_square = second_moment(nu, gradient, decay)
  let direction = adam_direction(gradient, mean_square, bias_correction(decay, step), 1e-8)
  return f32(-learning_rate) * direction, mean_square
}"""
RATE = optim.warmup_constant_schedule(0, 0.25, 2)
AVERAGE = optim.schedule_free(optim.adamw(RATE, b1=0), RATE, state_dtype="float32")
CLIPPED = optim.chain(optim.clip_by_global_norm(1.0), AVERAGE)
RULES = {
    "sgd": optim.sgd(0.1, 0.9),
    "adam": optim.adam(0.1),
    "adamw": optim.adamw(RATE, weight_decay=0.1),
    "lion": optim.lion(0.1),
    "custom": optim.custom(RMSPROP, learning_rate=0.1, decay=0.9),
    "nesting": optim.apply_if_finite(optim.MultiSteps(CLIPPED, 2), 5),
}
DTYPES = ["float32", "bfloat16", "float16"]
# The nesting is saved in the middle of a round.
BEFORE, AFTER = range(5), range(5, 8)


def numbers(seed):
    return [np.sin(np.arange(1, 5, dtype=np.float32) * (seed + 2) + i) for i in range(len(DTYPES))]


def torch_start(name, values=None):
    values = values or [
        torch.tensor(x).to(getattr(torch, dtype))
        for x, dtype in zip(numbers(-1), DTYPES, strict=True)
    ]
    params = [torch.nn.Parameter(x.clone()) for x in values]
    rule = RULES[name.removeprefix("noisy ")]
    return kiln.torch.Optimizer(params, rule, stochastic_rounding=name.startswith("noisy"))


def torch_train(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for p, gradient in zip(params, numbers(step), strict=True):
            p.grad = torch.tensor(gradient).to(p)
        optimizer.step()
    return [p.detach().clone() for p in params]


def distributed_state(optimizer):
    model = torch.nn.ParameterList(optimizer.param_groups[0]["params"])
    return model, dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def jax_arrays(seed):
    import jax.numpy as jnp

    return [jnp.asarray(x, dtype) for x, dtype in zip(numbers(seed), DTYPES, strict=True)]


def jax_train(tx, params, state, steps):
    import optax

    for step in steps:
        updates, state = tx.update(jax_arrays(step), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def save(folder):
    import copy

    from flax import serialization

    from kiln.jax import transform

    runs = {}
    for name in [*RULES, "noisy nesting"]:
        optimizer = torch_start(name)
        weights = torch_train(optimizer, BEFORE)
        checkpoint = copy.deepcopy(optimizer.state_dict())
        later = torch_train(optimizer, AFTER)
        runs[name] = {"weights": weights, "checkpoint": checkpoint, "later": later}
    torch.save(runs, folder / "rules.pt")

    optimizer = torch_start("nesting")
    torch_train(optimizer, BEFORE)
    torch.save(optimizer, folder / "rule-pickled.pt")
    dcp.save(distributed_state(optimizer)[1], checkpoint_id=folder / "rule-distributed")

    runs = {}
    for name, rule in RULES.items():
        tx = transform(rule)
        params, state = jax_train(tx, jax_arrays(-1), tx.init(jax_arrays(-1)), BEFORE)
        later, _ = jax_train(tx, params, state, AFTER)
        runs[name] = {"weights": params, "state": serialization.to_bytes(state), "later": later}
    (folder / "rules.msgpack").write_bytes(serialization.msgpack_serialize(runs))


if __name__ == "__main__":
    save(Path(sys.argv[1]))
