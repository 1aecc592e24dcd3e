"""Times Kiln from Python beside its peers on one GPU: optimizer steps, launches and first kernels.

Usage: python tools/bench/python_peers.py

It needs Triton and lion-pytorch. Each figure is a median of rounds that alternate the two sides.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

import lion_pytorch
import lion_pytorch.triton
import torch
from racing import beside_copy, check_first_step, gpt2_parameters, race, report, seconds_per_call
from timing import Run

import kiln

SIDES = ("kiln", "triton")
SMALL = 1024


def time_steps() -> None:
    # Here, because the processes that time a first kernel have no use for it.
    from kiln.torch import AdamW, Lion

    triton_lion = functools.partial(lion_pytorch.Lion, use_triton=True)
    fused_adamw = functools.partial(torch.optim.AdamW, fused=True)
    for name, dtype, adamw_goal in (("f32", torch.float32, 1.15), ("bf16", torch.bfloat16, 1.35)):
        for ours_type, peer_type, peer_name, goal, moments in (
            (Lion, triton_lion, "lion-pytorch", 6, 1),
            (AdamW, fused_adamw, "torch fused", adamw_goal, 2),
        ):
            weights = gpt2_parameters(dtype), gpt2_parameters(dtype)
            our_step = ours_type(weights[0], weight_decay=0.01).step
            peer_step = peer_type(weights[1], weight_decay=0.01).step
            check_first_step((our_step, peer_step), *weights)
            ours, peer = race(our_step, peer_step, calls=50)
            verdict = f"{peer / ours:.2f}x its speed (goal >= {goal})"
            case = f"GPT-2 {ours_type.__name__}.step() {name}"
            report(case, ours, peer, verdict, peer_name)
            # The gradient is read. The weight and each moment are read and written.
            beside_copy(case, our_step, (3 + 2 * moments) * dtype.itemsize, calls=50, goal="95")


def small_lion(side: str) -> Run:
    """One launch of each side's Lion. Triton's skips its autotuner, which would add to its time."""
    p, g, m = (torch.randn(SMALL, device="cuda") for _ in range(3))
    if side == "kiln":
        # Parsing is part of the first call, as it is for Triton.
        return lambda: kiln.kernel("lion")(p, g, m, 1e-4, 0.9, 0.99, 0.01)
    kernel = lion_pytorch.triton.update_fn_kernel.fn
    return lambda: kernel[(1,)](p, g, m, 1e-4, 0.01, 0.9, 0.99, SMALL, BLOCK_SIZE=SMALL)


def time_launches() -> None:
    ours, peer = race(small_lion("kiln"), small_lion("triton"), calls=5000)
    report("warm launch", ours, peer, f"{ours / peer:.2f}x its time (goal <= 0.4)", "Triton")


def time_first_kernels() -> None:
    """One process for each figure, because each takes seconds to import torch."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("KILN", "TRITON")}

        def first_call(side: str) -> float:
            command = [sys.executable, __file__, "--first-call", side]
            return float(subprocess.check_output(command, env=os.environ | caches))

        for cache, goal in (("empty", 0.2), ("warm", 0.02)):
            ours, peer = map(first_call, SIDES)
            verdict = f"{ours / peer:.3f}x its time (goal <= {goal})"
            report(f"first kernel, {cache} cache", ours, peer, verdict, "Triton")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-call", choices=SIDES, help="print only this side's first call")
    if side := parser.parse_args().first_call:
        print(seconds_per_call(small_lion(side), 1))
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"{'':<28}{'Kiln':>13}{'peer':>13}")
    time_launches()
    time_steps()
    time_first_kernels()


if __name__ == "__main__":
    main()
