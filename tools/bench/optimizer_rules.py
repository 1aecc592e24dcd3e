"""Times composed rules, schedule-free AdamW and 8-bit state on GPT-2's 148 tensors, on one GPU.

Usage: python tools/bench/optimizer_rules.py

It needs schedulefree, optax and JAX for CUDA. Times include all of Python's. A step's bytes are
those that its maths must read and write.
"""

import os
from collections.abc import Callable
from typing import Any

import numpy
import schedulefree
import torch
from racing import (
    Weights,
    beside_copy,
    check_first_step,
    check_weights,
    gpt2_parameters,
    race,
    report,
)
from timing import Run

from kiln import optim
from kiln.torch import AdamW8bit, AdamWScheduleFree, Lion8bit, Optimizer

ROUND = 4
CALLS = 5 * ROUND


def chain(library: Any, schedule_free: Any) -> Any:
    rate = library.warmup_constant_schedule(0, 1e-3, 100)
    average = schedule_free(library.adamw(rate, b1=0), rate)
    clipped = library.chain(library.clip_by_global_norm(1), average)
    return library.apply_if_finite(library.MultiSteps(clipped, ROUND), 5)


def chain_bytes(size: int) -> float:
    """For each element and call, with `size` bytes in a weight, and an accumulator in f32."""
    gradients = 2 * ROUND * size
    # All but the round's first call read it, all but the last write it, and the norm reads it.
    accumulator = 4 * (2 * (ROUND - 1) + 1)
    return (gradients + accumulator + 6 * size) / ROUND


def beside_peer(
    name: str,
    dtype: torch.dtype,
    steps: Callable[[Weights, Weights], tuple[Run, Run]],
    goal: float,
    peer_name: str,
) -> None:
    weights = gpt2_parameters(dtype), gpt2_parameters(dtype)
    ours, peer = steps(*weights)
    check_first_step((ours, peer), *weights)
    ours_time, peer_time = race(ours, peer, CALLS, rounds=5)
    verdict = f"{peer_time / ours_time:.2f}x its speed (goal >= {goal})"
    report(name, ours_time, peer_time, verdict, peer_name)


def clipped_steps(ours: Weights, theirs: Weights) -> tuple[Run, Run]:
    fused = torch.optim.AdamW(theirs, fused=True)
    return (
        Optimizer(ours, optim.chain(optim.clip_by_global_norm(1), optim.adamw(1e-3))).step,
        lambda: (torch.nn.utils.clip_grad_norm_(theirs, 1), fused.step()),
    )


def schedule_free_steps(ours: Weights, theirs: Weights) -> tuple[Run, Run]:
    pair = AdamWScheduleFree(ours), schedulefree.AdamWScheduleFree(theirs)
    for optimizer in pair:
        optimizer.train()
    return pair[0].step, pair[1].step


def time_torch(label: str, dtype: torch.dtype) -> None:
    ours = gpt2_parameters(dtype)
    step = Optimizer(ours, chain(optim, optim.schedule_free)).step
    beside_copy(f"whole chain {label}", step, chain_bytes(dtype.itemsize), CALLS, goal=90)

    beside_peer(f"clip and AdamW {label}", dtype, clipped_steps, 1.4, "torch")
    beside_peer(f"AdamWScheduleFree {label}", dtype, schedule_free_steps, 2.5, "schedulefree")

    for moments, coded in enumerate((Lion8bit(ours), AdamW8bit(ours)), 1):
        moved = 3 * dtype.itemsize + 2 * moments * (1 + 4 / 256)
        beside_copy(f"{type(coded).__name__} {label}", coded.step, moved, CALLS, goal=70)
    tensors = {id(x): x for state in coded.state.values() for x in state.values()}
    size = sum(x.nbytes for x in tensors.values()) / (2 * sum(p.numel() for p in ours))
    print(f"8-bit state: {size:.4f} bytes a value (goal <= 1.02)")


def torch_steps() -> Callable[[], Weights]:
    """CALLS calls of the chain."""
    weights = gpt2_parameters(torch.float32)
    step = Optimizer(weights, chain(optim, optim.schedule_free)).step

    def run() -> Weights:
        for _ in range(CALLS):
            step()
        return weights

    return run


def jax_steps(uses_kiln: bool) -> Callable[[], Any]:
    """CALLS calls of the chain, jitted with donated buffers, and a wait for the last."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import optax

    from kiln.jax import transform

    if uses_kiln:
        tx = transform(chain(optim, optim.schedule_free))
    else:
        tx = chain(optax, optax.contrib.schedule_free)
    weights = gpt2_parameters(torch.float32)
    params = [jax.numpy.from_dlpack(p) + 0 for p in weights]
    gradients = [jax.numpy.from_dlpack(p.grad) + 0 for p in weights]
    carried = params, tx.init(params)

    def step(pair: Any, gradients: Any) -> Any:
        updates, state = tx.update(gradients, pair[1], pair[0])
        return optax.apply_updates(pair[0], updates), state

    jitted = jax.jit(step, donate_argnums=0)

    def run() -> Any:
        nonlocal carried
        for _ in range(CALLS):
            carried = jitted(carried, gradients)
        carried[0][-1].block_until_ready()
        return carried[0]

    return run


def copied(arrays: Any) -> Weights:
    return [torch.tensor(numpy.asarray(x.cpu() if torch.is_tensor(x) else x)) for x in arrays]


def time_optax() -> None:
    peer = jax_steps(uses_kiln=False)
    expected = copied(peer())
    for name, work in (("torch", torch_steps()), ("JAX", jax_steps(uses_kiln=True))):
        check_weights(copied(work()), expected)
        ours, theirs = (time / CALLS for time in race(work, peer, calls=1, rounds=5))
        verdict = f"{theirs / ours:.2f}x optax's speed (goal >= 1)"
        report(f"whole chain f32, {name}", ours, theirs, verdict, "optax")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':<28}{'Kiln':>13}{'peer':>13}")
    time_torch("f32", torch.float32)
    time_torch("bf16", torch.bfloat16)
    time_optax()


if __name__ == "__main__":
    main()
