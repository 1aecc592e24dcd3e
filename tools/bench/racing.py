"""What the benchmarks of optimizer steps share."""

import math
import statistics
import time

import torch
from results import record
from timing import Run, check

import kiln

Weights = list[torch.Tensor]

GPT2_SHAPES: dict[tuple[int, ...], int] = {
    (50257, 768): 1,
    (1024, 768): 1,
    (768, 2304): 12,
    (2304,): 12,
    (768, 768): 12,
    (768, 3072): 12,
    (3072,): 12,
    (3072, 768): 12,
    (768,): 74,
}
GPT2_SIZE = sum(math.prod(shape) * count for shape, count in GPT2_SHAPES.items())


def seconds_per_call(work: Run, calls: int) -> float:
    """By the host's clock, so that it counts whichever of Python and the GPU is slower."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def race(ours: Run, peer: Run, calls: int, rounds: int = 7) -> tuple[float, float]:
    samples: dict[Run, list[float]] = {ours: [], peer: []}
    for work in samples:
        seconds_per_call(work, 3)
    for index in range(rounds):
        for work in (ours, peer) if index % 2 == 0 else (peer, ours):
            samples[work].append(seconds_per_call(work, calls))
    return statistics.median(samples[ours]), statistics.median(samples[peer])


def report(name: str, ours: float, peer: float, verdict: str, peer_name: str) -> None:
    record(name, peer_name, ours, peer)
    unit, factor = ("us", 1e6) if peer < 1e-4 else ("ms", 1e3)
    print(
        f"{name:<28}{ours * factor:>10.3f} {unit}{peer * factor:>10.3f} {unit}  {verdict}",
        flush=True,
    )


def beside_copy(name: str, step: Run, bytes_each: float, calls: int, goal: int) -> None:
    """A step on GPT-2, against a device copy that moves as many bytes for each weight."""
    source = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    ours, copy = race(step, lambda: target.copy_(source), calls, rounds=5)
    before = kiln.stats()["launches"]
    seconds_per_call(step, calls)
    launches = (kiln.stats()["launches"] - before) / calls
    copy *= bytes_each * GPT2_SIZE / (2 * source.numel())
    verdict = f"{copy / ours:.0%} of copy (goal >= {goal}), {launches:g} launches"
    report(name, ours, copy, verdict, "copy")


def gpt2_parameters(dtype: torch.dtype, device: str = "cuda") -> Weights:
    """The same at each call. Weights start far smaller than a step, so a wrong step shows."""
    torch.manual_seed(0)
    shapes = [shape for shape, count in GPT2_SHAPES.items() for _ in range(count)]
    parameters = [torch.randn(shape, dtype=dtype, device=device) * 1e-6 for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def check_weights(ours: Weights, theirs: Weights) -> None:
    for result, expected in zip(ours, theirs, strict=True):
        check(result, expected)


def check_first_step(steps: tuple[Run, Run], ours: Weights, theirs: Weights) -> None:
    for step in steps:
        step()
    check_weights(ours, theirs)
