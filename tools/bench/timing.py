"""How a benchmark checks a kernel against its peer, and times single calls of both."""

import statistics
import sys
import time
from collections.abc import Callable, Collection
from typing import Any

import torch
from results import record

Run = Callable[[], object]
Clock = Callable[[Run], float]
Shape = tuple[int, ...]


def chosen_parts(parts: Collection[str]) -> Collection[str]:
    """Those that the command line names, or else all. Also prints the card's name."""
    if unknown := set(sys.argv[1:]) - set(parts):
        raise SystemExit(f"unknown part {unknown.pop()!r}; there are {', '.join(parts)}")
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(), flush=True)
    return sys.argv[1:] or parts


def randn(shape: Shape) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def gpu_seconds(run: Run) -> float:
    """The GPU's time alone: it is kept busy while the host queues the calls."""
    event: Any = torch.cuda.Event
    first, start, end = (event(enable_timing=True) for _ in range(3))
    first.record()
    run()
    end.record()
    end.synchronize()
    if first.elapsed_time(end) > 100:
        return float(first.elapsed_time(end)) / 1e3
    repeats = max(2, min(10, int(8 / first.elapsed_time(end))))
    spin: Any = torch.cuda._sleep
    spin(repeats * 800_000)
    run()
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def cpu_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def settled_seconds(run: Run, calls: int = 5) -> float:
    """Each side's threads spin for a while after a call, which would slow the other's."""
    time.sleep(0.2)
    return statistics.median(cpu_seconds(run) for _ in range(calls))


def race(ours: Run, peer: Run, clock: Clock = gpu_seconds, rounds: int = 5) -> tuple[float, float]:
    """The median round's times. A card slows as it heats, so the peer runs between Kiln's runs."""
    pairs = []
    for _ in range(rounds):
        first, *theirs, last = (clock(run) for run in (ours, peer, peer, ours))
        pairs.append(((first + last) / 2, statistics.mean(theirs)))
    return sorted(pairs, key=lambda pair: pair[1] / pair[0])[rounds // 2]


def report(name: str, peer: str, times: tuple[float, float], flop: float) -> float:
    ours, theirs = times
    print(
        f"{name:52}{ours * 1e6:9.1f} us {flop / ours / 1e12:7.2f} TFLOP/s"
        f"   {peer} {theirs * 1e6:.1f} us   {theirs / ours:5.2f}x",
        flush=True,
    )
    record(name, peer, ours, theirs)
    return theirs / ours


def summarize(name: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"{name}: geometric mean {mean:.3f}x, least {min(ratios):.2f}x", flush=True)


def check(result: torch.Tensor, expected: torch.Tensor) -> None:
    difference = result.detach().float() - expected.detach().float()
    error = float(difference.norm() / expected.detach().float().norm())
    if not error < 1e-2:
        raise ArithmeticError(f"wrong result: the relative error is {error}")
