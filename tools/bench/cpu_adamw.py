"""Times Kiln's AdamW on the CPU beside torch's fused one, on GPT-2's 148 tensors in f32.

Usage: python tools/bench/cpu_adamw.py [--threads N]
"""

import argparse
import functools
import os

import torch
from racing import check_first_step, gpt2_parameters
from results import record
from timing import race, settled_seconds

from kiln.torch import AdamW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    threads = parser.parse_args().threads
    os.environ["KILN_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)

    ours, theirs = (gpt2_parameters(torch.float32, "cpu") for _ in range(2))
    steps = AdamW(ours).step, torch.optim.AdamW(theirs, fused=True).step
    check_first_step(steps, ours, theirs)

    # A shared machine's memory changes speed within seconds, so the sides alternate step by step.
    ours_time, peer_time = race(*steps, functools.partial(settled_seconds, calls=1), rounds=21)
    record("GPT-2 AdamW f32, on the CPU", "torch fused", ours_time, peer_time)
    print(
        f"GPT-2 AdamW f32, {threads} threads: Kiln {ours_time * 1e3:.1f} ms, "
        f"torch {torch.__version__} fused {peer_time * 1e3:.1f} ms; "
        f"{peer_time / ours_time:.2f}x its speed (goal >= 1)"
    )


if __name__ == "__main__":
    main()
