"""Times attention's backward pass, and block-sparse attention, beside their peers on a GPU.

usage: python tools/bench/attention_training.py [dense] [flex]
"""

import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from attention import ALIBI, DENSE
from timing import Run, Shape, check, race, randn, report, summarize
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kiln.torch

Attend = Callable[..., torch.Tensor]
SPARSE = (2, 16, 8192, 64)


def both_passes(shape: Shape, ours: Attend, peer: Attend) -> list[tuple[Run, Run]]:
    """Kiln's run and the peer's, forward and then backward, once their results agree."""
    inputs = [randn(shape).requires_grad_() for _ in range(3)]
    d_o = randn(shape)
    mine, theirs = ours(*inputs), peer(*inputs)

    def back(o: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(o, inputs, d_o, retain_graph=True)

    for pair in zip((mine, *back(mine)), (theirs, *back(theirs)), strict=True):
        check(*pair)
    return [
        (lambda: ours(*inputs), lambda: peer(*inputs)),
        (lambda: back(mine), lambda: back(theirs)),
    ]


def against_cudnn(shape: Shape, causal: bool, deterministic: bool = False) -> float:
    def ours(*inputs: torch.Tensor) -> torch.Tensor:
        q, k, v = inputs
        return kiln.torch.attention(q, k, v, causal=causal, deterministic=deterministic)

    def peer(*inputs: torch.Tensor) -> torch.Tensor:
        q, k, v = inputs
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=causal)

    name = f"backward {list(shape)}{' causal' * causal}{' deterministic' * deterministic}"
    flop = 10 * math.prod(shape) * shape[2] / (1 + causal)
    return report(name, "cuDNN", race(*both_passes(shape, ours, peer)[1]), flop)


def dense() -> None:
    ratios = [against_cudnn(shape, causal) for shape in DENSE for causal in (False, True)]
    summarize("backward against cuDNN", ratios)
    against_cudnn(DENSE[0], causal=True, deterministic=True)


@dataclass(frozen=True)
class Trial:
    """FlexAttention with one choice of tiles. `block` is 0 for ALiBi."""

    block: int
    mask_block: int = 128
    forward: tuple[int, int] | None = None
    backward: tuple[int, int] | None = None

    def kernel_options(self) -> dict[str, int]:
        options: dict[str, int] = {}
        if self.forward:
            options |= {"fwd_BLOCK_M": self.forward[0], "fwd_BLOCK_N": self.forward[1]}
        if self.backward:
            step, own = self.backward
            options |= {"bwd_BLOCK_M1": step, "bwd_BLOCK_N1": own}
            options |= {"bwd_BLOCK_M2": own, "bwd_BLOCK_N2": step}
        return options


TRIALS = [
    Trial(0),
    *(Trial(block) for block in (128, 64, 16)),
    *(Trial(block, max(block, 64), (64, 64), (64, 64)) for block in (128, 64, 16)),
    Trial(64, 64, (64, 32), (32, 64)),
    Trial(16, 64, (64, 32), (32, 64)),
    Trial(16, 16, (16, 16), (16, 16)),
]


def live_blocks(block: int) -> torch.Tensor:
    """Windows of 512 tokens, and the last block of every 2048 as a column that all see."""
    starts = torch.arange(0, SPARSE[2], block, device="cuda")
    return (starts[:, None] // 512 == starts // 512) | ((starts + block) % 2048 == 0)


def passes_of(trial: Trial) -> list[tuple[Run, Run]]:
    theirs: dict[str, Any] = {"kernel_options": trial.kernel_options()}
    ours: dict[str, Any]
    block, shape = trial.block, SPARSE if trial.block else ALIBI
    if block:
        live = live_blocks(block)
        ours = {"block_layout": kiln.torch.BlockLayout(live, block)}
        sees: Any = lambda _b, _h, i, j: live[i // block, j // block]  # noqa: E731
    else:
        slopes = torch.exp2(-8 * torch.arange(1, shape[1] + 1, device="cuda") / shape[1])
        ours = {"alibi_slopes": slopes, "causal": True}
        theirs["score_mod"] = lambda score, _b, h, i, j: score + slopes[h] * (j - i)
        sees = lambda _b, _h, i, j: i >= j  # noqa: E731
    theirs["block_mask"] = create_block_mask(
        sees, None, None, shape[2], shape[2], BLOCK_SIZE=trial.mask_block
    )
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    attention: Any = kiln.torch.attention
    return both_passes(shape, lambda *x: attention(*x, **ours), lambda *x: compiled(*x, **theirs))


def run_trial(trial: Trial, compiled: Any, turn: Any) -> list[tuple[float, float]]:
    """In a process of its own. All compile at once, and then take turns at the GPU."""
    from torch._functorch import config
    from torch._inductor.choices import InductorChoices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig

    config.donated_buffer = False
    if trial.backward:
        # Whatever the options say, Inductor needs its default tiles to divide the mask's blocks.
        narrow = [FlexBwDConfig(16, 16, 16, 16, 3, 4 if trial.mask_block > 16 else 1)]
        mock.patch.object(
            InductorChoices, "get_flex_attention_bwd_configs", return_value=narrow
        ).start()
    try:
        passes = passes_of(trial)
    finally:
        compiled.wait()
    with turn:
        return [race(*runs, rounds=3) for runs in passes]


def report_sparse(block: int, results: dict[Trial, list[tuple[float, float]]]) -> None:
    own = {trial: times for trial, times in results.items() if trial.block == block}
    flop = 14 * math.prod(SPARSE) * SPARSE[2] * float(live_blocks(block).float().mean())
    forward = min((times[0] for times in own.values()), key=lambda pair: pair[1])
    best = min((times[1] for times in own.values()), key=lambda pair: pair[1])
    for peer, backward in (("best tiles", best), ("default backward", own[Trial(block)][1])):
        total = (forward[0] + backward[0], forward[1] + backward[1])
        report(f"sparse, block {block}, forward and backward", f"Flex, {peer}", total, flop)


def flex() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(TRIALS), spawn) as pool:
        compiled, turn = manager.Barrier(len(TRIALS)), manager.Lock()
        futures = {trial: pool.submit(run_trial, trial, compiled, turn) for trial in TRIALS}
        results = {}
        for trial, future in futures.items():
            if error := future.exception():
                print(f"{trial} failed: {str(error)[:200]}", flush=True)
                continue
            results[trial] = future.result()
            shown = (f"{ours * 1e6:.0f} and {peer * 1e6:.0f} us" for ours, peer in results[trial])
            print(f"{trial}: Kiln and Flex take {', then '.join(shown)}", flush=True)
    report("backward, ALiBi", "Flex", results[Trial(0)][1], 5 * math.prod(ALIBI) * ALIBI[2])
    for block in (128, 64, 16):
        report_sparse(block, results)


PARTS: dict[str, Callable[[], None]] = {"dense": dense, "flex": flex}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        raise SystemExit(f"unknown part {unknown.pop()!r}\n{__doc__}")
    for chosen in sys.argv[1:] or PARTS:
        PARTS[chosen]()
