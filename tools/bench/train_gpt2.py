"""Trains GPT-2 on the bytes of Kiln's sources: with Kiln's attention and AdamW, and with torch's.

Both runs start from the same weights and see the same batches. Fails if their losses part.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kiln.torch

Attention = Callable[..., Tensor]
HEAD_DIM = 64
# Losses are compared as means over this many steps, and may differ by this share.
WINDOW, TOLERANCE = 20, 0.02


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor, attend: Attention) -> Tensor:
        parts = self.project(x).chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2) for part in parts)
        x = x + self.merge(attend(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Gpt2(nn.Module):
    def __init__(self, layers: int, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                is_residual = "merge" in name or "mlp.3" in name
                nn.init.normal_(weight, std=0.02 / (2 * layers if is_residual else 1) ** 0.5)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, text: Tensor, attend: Attention) -> Tensor:
        x = self.tokens(text[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x, attend)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


class Run:
    def __init__(self, model: Gpt2, attend: Attention, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.attend, self.optimizer = model, attend, optimizer
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, text: Tensor, lr: float) -> None:
        start = time.perf_counter()
        self.optimizer.param_groups[0]["lr"] = lr
        with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
            loss = self.model(text, self.attend)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def batches(steps: int, batch: int, length: int, device: str) -> Tensor:
    root = Path(__file__).parents[2]
    files = sorted([*root.glob("docs/*.md"), *root.glob("ir/**/*.?pp"), *root.glob("src/**/*.?pp")])
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    starts = torch.randint(len(text) - length, (steps, batch, 1))
    return text[starts + torch.arange(length + 1)].to(device, torch.int64)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, size in {
        "steps": 200,
        "layers": 12,
        "width": 768,
        "batch": 8,
        "length": 1024,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    options = parser.parse_args()
    if options.device != "cpu" and not torch.cuda.is_available():
        print("skipped: it needs a GPU; for a CPU, pass --device cpu and smaller sizes")
        return 0

    torch.manual_seed(0)
    with torch.device(options.device):
        ours = Gpt2(options.layers, options.width, options.length)
    theirs = copy.deepcopy(ours)
    runs = {
        "Kiln": Run(
            ours,
            kiln.torch.scaled_dot_product_attention,
            kiln.torch.AdamW(ours.parameters(), betas=(0.9, 0.95), weight_decay=0.1),
        ),
        "torch": Run(
            theirs,
            F.scaled_dot_product_attention,
            torch.optim.AdamW(theirs.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True),
        ),
    }
    for step, text in enumerate(
        batches(options.steps, options.batch, options.length, options.device)
    ):
        for run in runs.values():
            run.step(text, lr=2e-4 * min((step + 1) / 50, 1))

    print(f"{'steps':<12}{'Kiln':>10}{'torch':>10}")
    gaps = []
    for first in range(0, options.steps, WINDOW):
        mine, peer = (statistics.fmean(run.losses[first : first + WINDOW]) for run in runs.values())
        gaps.append(abs(mine / peer - 1))
        print(f"{f'{first + 1}-{min(first + WINDOW, options.steps)}':<12}{mine:10.4f}{peer:10.4f}")
    times = (1e3 * statistics.median(run.seconds) for run in runs.values())
    print(f"{'ms a step':<12}" + "".join(f"{time:10.2f}" for time in times))
    print(f"The mean losses differ by at most {max(gaps):.2%}; {TOLERANCE:.0%} is allowed.")
    return 0 if all(gap <= TOLERANCE for gap in gaps) else 1


if __name__ == "__main__":
    sys.exit(main())
