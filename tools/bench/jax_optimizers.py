"""Times the whole chain of rules inside a jitted training step of GPT-2 in f32, beside optax's.

usage: python tools/bench/jax_optimizers.py [tiny]

It needs JAX for CUDA, and what optimizer_rules.py needs. An optimizer's time is what it adds to a
step that only makes the gradients: by the wall clock, and as the time for which JAX's profiler
sees the GPU at work. `tiny` runs a small model on any device, by the wall clock alone.
"""

import functools
import math
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optimizer_rules import ROUND, chain
from racing import report
from timing import Clock, Run, cpu_seconds, race

from kiln import optim
from kiln.jax import transform

CALLS = 2 * ROUND
# All programs then make the gradients by the same cuBLAS calls, and compile in seconds.
SAME_PRODUCTS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# From the parameters, the gradients and the state, to the new parameters and state.
Step = Callable[[Any, Any, Any], tuple[Any, Any]]


class Model(NamedTuple):
    vocabulary: int = 50257
    length: int = 1024
    width: int = 768
    layers: int = 12


def weights(model: Model) -> Any:
    numbers, width = np.random.default_rng(0), model.width

    def matrix(*shape: int) -> Any:
        return (numbers.random(shape, np.float32) - 0.5) / 16

    def dense(inputs: int, outputs: int) -> Any:
        return matrix(inputs * width, outputs * width), matrix(outputs * width)

    def norm() -> Any:
        return 1 + matrix(width), matrix(width)

    layers = [
        (norm(), dense(1, 3), dense(1, 1), norm(), dense(1, 4), dense(4, 1))
        for _ in range(model.layers)
    ]
    return matrix(model.vocabulary, width), matrix(model.length, width), layers, norm()


def loss(params: Any, tokens: Any) -> Any:
    def dense(pair: Any, x: Any) -> Any:
        return x @ pair[0] + pair[1]

    def norm(pair: Any, x: Any) -> Any:
        return jax.nn.standardize(x) * pair[0] + pair[1]

    words, positions, layers, last = params
    x = words[tokens[:, :-1]] + positions
    for first, qkv, out, second, up, down in layers:
        heads = dense(qkv, norm(first, x)).reshape(*x.shape[:2], -1, 64)
        q, k, v = jnp.split(heads, 3, axis=2)
        x += dense(out, jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        x += dense(down, jax.nn.gelu(dense(up, norm(second, x))))
    logits = norm(last, x) @ words.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def through_updates(tx: Any, params: Any, gradients: Any, state: Any) -> tuple[Any, Any]:
    updates, state = tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def optimizers() -> dict[str, tuple[Callable[[Any], Any], Step]]:
    """How each makes its state, and its step. The first keeps the gradients as its state."""
    ours = transform(chain(optim, optim.schedule_free))
    peer = chain(optax, optax.contrib.schedule_free)
    return {
        "none": (optax.tree.zeros_like, lambda params, gradients, _: (params, gradients)),
        "optax": (peer.init, functools.partial(through_updates, peer)),
        "step": (ours.init, ours.step),
        "update": (ours.init, functools.partial(through_updates, ours)),
    }


def jitted(step: Step) -> Any:
    return jax.jit(
        lambda params, tokens, state: step(params, jax.grad(loss)(params, tokens), state),
        donate_argnums=(0, 2),
        keep_unused=True,
    )


class Training:
    def __init__(self, start: Any, batches: list[Any], init: Any, step: Step) -> None:
        self.params, self._batches = jax.tree.map(jnp.array, start), batches
        self._state = init(self.params)
        self._lowered = jitted(step).lower(self.params, batches[0], self._state)

    def warm(self) -> None:
        self._step = self._lowered.compile(SAME_PRODUCTS)

    def __call__(self) -> None:
        for tokens in self._batches:
            self.params, self._state = self._step(self.params, tokens, self._state)
        jax.block_until_ready((self.params, self._state))


def busy_seconds(run: Run) -> float:
    """How long at least one kernel or copy was running."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    spans = sorted(
        (event.start_ns, event.start_ns + event.duration_ns)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )
    if not spans:
        raise RuntimeError("JAX's profiler saw no work on a GPU; it needs CUPTI")
    busy, reached = 0.0, -math.inf
    for start, end in spans:
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1e9


@jax.jit
def error_of_move(start: Any, ours: Any, theirs: Any) -> Any:
    error, move = (optax.tree.norm(optax.tree.sub(x, theirs)) for x in (ours, start))
    return error / move


def compare(runs: dict[str, Training], label: str, clock: Clock, rounds: int) -> None:
    alone = race(runs["none"], runs["optax"], clock, rounds)[0]
    print(f"{label}: the gradients alone take {alone / CALLS * 1e3:.3f} ms", flush=True)
    for name in ("step", "update"):
        ours, theirs = ((x - alone) / CALLS for x in race(runs[name], runs["optax"], clock, rounds))
        report(f"JAX chain, {name}, {label}", ours, theirs, f"{theirs / ours:.2f}x", "optax")


def main(is_tiny: bool) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    model = Model(100, 16, 64, 1) if is_tiny else Model()
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=(CALLS, 2, model.length + 1))
    start, batches = jax.device_put((weights(model), list(tokens)))
    runs = {name: Training(start, batches, *pair) for name, pair in optimizers().items()}
    with ThreadPoolExecutor() as pool:
        list(pool.map(Training.warm, runs.values()))
    for run in runs.values():
        run()
    for name in ("step", "update"):
        # Adam's first steps follow a gradient's sign, which rounding decides for the smallest.
        if (
            not (error := float(error_of_move(start, runs[name].params, runs["optax"].params)))
            < 0.1
        ):
            raise ArithmeticError(f"{name}: wrong result: the relative error is {error}")
    compare(runs, "wall", cpu_seconds, rounds=3)
    if not is_tiny:
        compare(runs, "GPU", busy_seconds, rounds=1)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["tiny"]):
        raise SystemExit(__doc__)
    main(is_tiny=bool(sys.argv[1:]))
