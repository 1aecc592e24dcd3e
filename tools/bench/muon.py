"""Times a step of Muon beside torch's, by the host's clock, after checking it against that.

usage: python tools/bench/muon.py [PART...]
"""

import torch
from racing import race, report
from timing import chosen_parts

import kiln.torch

Shapes = list[tuple[int, int]]

# Each model's matrices, and how many times as fast as torch's a step should be.
PARTS: dict[str, tuple[Shapes, float]] = {
    "gpt2": ([(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12, 5),
    "large": (([(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]) * 16, 1.6),
}


def optimizers_for(shapes: Shapes) -> tuple[torch.optim.Optimizer, torch.optim.Optimizer]:
    """Kiln's and torch's, which have taken one step from 0 and agree on it."""
    ours, theirs = ([torch.zeros(shape, device="cuda") for shape in shapes] for _ in range(2))
    for own, other in zip(ours, theirs, strict=True):
        own.grad = other.grad = torch.randn_like(own)
    optimizers = kiln.torch.Muon(ours), torch.optim.Muon(theirs)
    for optimizer in optimizers:
        optimizer.step()
    for own, other in zip(ours, theirs, strict=True):
        if not (error := float((own - other).norm() / other.norm())) < 0.03:
            raise ArithmeticError(f"wrong result: the relative error is {error}")
    return optimizers


def time_steps(name: str) -> None:
    shapes, goal = PARTS[name]
    own, other = optimizers_for(shapes)
    ours, theirs = race(own.step, other.step, calls=3, rounds=3)
    report(f"Muon, {name}", ours, theirs, f"{theirs / ours:.2f}x (goal >= {goal})", "torch")


if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        time_steps(chosen)
