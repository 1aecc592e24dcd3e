"""Times composed rules, master weights, 8-bit state and Adafactor on GPT-2's 148 tensors.

usage: python tools/bench/optimizer_rules.py [PART...]

It needs a GPU. The part `peers` needs schedulefree, and `from_jax` optax and JAX for CUDA. The
columns and the goals are by the wall clock, which includes all of Python's time. Where the GPU
alone takes much less, the host is the limit. A step's bytes are those that its maths must read and
write.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy
import torch
from racing import (
    Weights,
    beside_copy,
    check_first_step,
    check_weights,
    gpt2_parameters,
    gpu_seconds_per_call,
    race,
    report,
)
from timing import Run

from kiln import optim
from kiln.torch import Adafactor, AdamW, AdamW8bit, AdamWScheduleFree, Lion8bit, Optimizer

ROUND = 4
CALLS = 5 * ROUND
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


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


def gpu_times(ours: Run, peer: Run, calls: int) -> str:
    own, other = race(ours, peer, calls, rounds=1, clock=gpu_seconds_per_call)
    return f"the GPU alone {own * 1e3:.3f} ms, {other / own:.2f}x"


def beside_peer(
    name: str,
    dtype: torch.dtype,
    steps: Callable[[Weights, Weights], tuple[Run, Run]],
    peer_name: str,
) -> None:
    weights = gpt2_parameters(dtype), gpt2_parameters(dtype)
    ours, peer = steps(*weights)
    check_first_step((ours, peer), *weights)
    ours_time, peer_time = race(ours, peer, CALLS, rounds=5)
    verdict = f"{peer_time / ours_time:.2f}x its speed; {gpu_times(ours, peer, CALLS)}"
    report(name, ours_time, peer_time, verdict, peer_name)


def clipped_steps(ours: Weights, theirs: Weights) -> tuple[Run, Run]:
    fused = torch.optim.AdamW(theirs, fused=True)
    return (
        Optimizer(ours, optim.chain(optim.clip_by_global_norm(1), optim.adamw(1e-3))).step,
        lambda: (torch.nn.utils.clip_grad_norm_(theirs, 1), fused.step()),
    )


def schedule_free_steps(ours: Weights, theirs: Weights) -> tuple[Run, Run]:
    import schedulefree

    pair = AdamWScheduleFree(ours), schedulefree.AdamWScheduleFree(theirs)
    for optimizer in pair:
        optimizer.train()
    return pair[0].step, pair[1].step


def whole_chain() -> None:
    for label, dtype in DTYPES.items():
        step = Optimizer(gpt2_parameters(dtype), chain(optim, optim.schedule_free)).step
        goal = "92 on an H100, 87 on an H200" if label == "bf16" else ""
        beside_copy(f"whole chain {label}", step, chain_bytes(dtype.itemsize), CALLS, goal)


def peers() -> None:
    for label, dtype in DTYPES.items():
        beside_peer(f"clip and AdamW {label}", dtype, clipped_steps, "torch")
        beside_peer(f"AdamWScheduleFree {label}", dtype, schedule_free_steps, "schedulefree")


def masters() -> None:
    for label, dtype in DTYPES.items():
        weights = gpt2_parameters(torch.bfloat16)
        step = AdamW(weights, state_dtype=dtype, master_weights=True).step
        beside_copy(f"masters, {label} moments", step, 10 + 4 * dtype.itemsize, CALLS, goal="95")


def eight_bit() -> None:
    for label, dtype in DTYPES.items():
        weights = gpt2_parameters(dtype)
        coded = [
            ("Lion8bit", 1, Lion8bit(weights)),
            ("AdamW8bit", 2, AdamW8bit(weights)),
            ("8-bit lion", 1, Optimizer(weights, optim.lion(1e-4), state_dtype=torch.int8)),
            ("8-bit adamw", 2, Optimizer(weights, optim.adamw(1e-3), state_dtype=torch.int8)),
        ]
        goal = "75 on an H100, 65 on an H200" if label == "bf16" else ""
        for name, moments, optimizer in coded:
            moved = 3 * dtype.itemsize + 2 * moments * (1 + 4 / 256)
            beside_copy(f"{name} {label}", optimizer.step, moved, CALLS, goal)
    for name, moments, optimizer in coded[1::2]:
        tensors = {id(x): x for state in optimizer.state.values() for x in state.values()}
        size = sum(x.nbytes for x in tensors.values()) / (moments * sum(p.numel() for p in weights))
        print(f"{name}'s state: {size:.4f} bytes a value")


def sums() -> None:
    weights = [gpt2_parameters(torch.float32) for _ in range(3)]
    ours = Adafactor(weights[0]).step
    eager, foreach = (torch.optim.Adafactor(weights[1 + i], foreach=bool(i)).step for i in (0, 1))
    check_first_step((ours, eager), *weights[:2])
    times = {peer: race(ours, peer, 4, rounds=3) for peer in (eager, foreach)}
    fastest = min(times, key=lambda peer: times[peer][1])
    ours_time, peer_time = times[fastest]
    verdict = f"{peer_time / ours_time:.2f}x its speed (goal >= 3); {gpu_times(ours, fastest, 4)}"
    report("Adafactor", ours_time, peer_time, verdict, "torch")
    for name, rule, moved in (
        ("adafactor", optim.adafactor(1e-2), 24),
        ("lamb", optim.lamb(1e-3), 44),
    ):
        beside_copy(f"the rule {name}", Optimizer(weights[0], rule).step, moved, CALLS)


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


def from_jax() -> None:
    peer = jax_steps(uses_kiln=False)
    expected = copied(peer())
    for name, work in (("torch", torch_steps()), ("JAX", jax_steps(uses_kiln=True))):
        check_weights(copied(work()), expected)
        ours, theirs = (time / CALLS for time in race(work, peer, calls=1, rounds=5))
        verdict = f"{theirs / ours:.2f}x optax's speed"
        report(f"whole chain f32, {name}", ours, theirs, verdict, "optax")


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (whole_chain, peers, masters, eight_bit, sums, from_jax)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        raise SystemExit(f"unknown part {unknown.pop()!r}; there are {', '.join(PARTS)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':<28}{'Kiln':>13}{'peer':>13}")
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
