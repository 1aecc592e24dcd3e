"""What the benchmarks of optimizer steps share."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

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


def gpu_seconds_per_call(work: Run, calls: int) -> float:
    """The GPU's time alone: the calls are queued behind a wait that outlasts the host's work."""
    cuda: Any = torch.cuda
    cycles_per_second = 2e9
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    cuda._sleep(int(1.5 * calls * seconds_per_call(work, calls) * cycles_per_second))
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def race(
    ours: Run,
    peer: Run,
    calls: int,
    rounds: int = 7,
    clock: Callable[[Run, int], float] = seconds_per_call,
) -> tuple[float, float]:
    samples: dict[Run, list[float]] = {ours: [], peer: []}
    for work in samples:
        seconds_per_call(work, 3)
    for index in range(rounds):
        for work in (ours, peer) if index % 2 == 0 else (peer, ours):
            samples[work].append(clock(work, calls))
    return statistics.median(samples[ours]), statistics.median(samples[peer])


def report(name: str, ours: float, peer: float, verdict: str, peer_name: str) -> None:
    record(name, peer_name, ours, peer)
    unit, factor = ("us", 1e6) if peer < 1e-4 else ("ms", 1e3)
    print(
        f"{name:<28}{ours * factor:>10.3f} {unit}{peer * factor:>10.3f} {unit}  {verdict}",
        flush=True,
    )


def beside_copy(name: str, step: Run, bytes_each: float, calls: int, goal: str = "") -> None:
    """A step on GPT-2, against a device copy that moves as many bytes for each weight."""
    source = torch.zeros(1 << 30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    copier = functools.partial(target.copy_, source)
    ours, copy = race(step, copier, calls, rounds=5)
    on_gpu, copy_on_gpu = race(step, copier, calls, rounds=1, clock=gpu_seconds_per_call)
    before = kiln.stats()["launches"]
    seconds_per_call(step, calls)
    launches = (kiln.stats()["launches"] - before) / calls
    share = bytes_each * GPT2_SIZE / (2 * source.numel())
    verdict = (
        f"{share * copy / ours:.0%} of copy{f' (goal >= {goal})' if goal else ''}; the GPU alone "
        f"{on_gpu * 1e3:.3f} ms, {share * copy_on_gpu / on_gpu:.0%}; {launches:g} launches"
    )
    report(name, ours, share * copy, verdict, "copy")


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
