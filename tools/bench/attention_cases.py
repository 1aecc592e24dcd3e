"""The calls that attention_sets.py times."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

DEVICE = "cuda"


@dataclass(frozen=True)
class Case:
    """The sizes that are 0 follow those of the queries. `block` asks for a block layout."""

    batch: int
    heads: int
    length: int
    dim: int
    kv_heads: int = 0
    keys: int = 0
    v_dim: int = 0
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    heads_last: bool = False
    bias: bool = False
    alibi: bool = False
    deterministic: bool = False
    dropout: float = 0.0
    softcap: float | None = None
    window: int | None = None
    block: int = 0

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.kv_heads}" * bool(self.kv_heads)
        dims = f"{self.dim}" + f"/{self.v_dim}" * bool(self.v_dim)
        flags = ("causal", "heads_last", "bias", "alibi", "deterministic")
        numbers = ("keys", "dropout", "softcap", "window", "block")
        notes = [
            *["f32"] * (self.dtype == torch.float32),
            *(name.replace("_", " ") for name in flags if getattr(self, name)),
            *(f"{name} {value:g}" for name in numbers if (value := getattr(self, name))),
        ]
        return f"[{self.batch},{heads},{self.length},{dims}] {', '.join(notes)}".rstrip()

    def random(self, batch: int, heads: int, length: int, dim: int) -> Tensor:
        shape = (batch, length, heads, dim) if self.heads_last else (batch, heads, length, dim)
        x = torch.randn(shape, device=DEVICE, dtype=self.dtype)
        return x.transpose(1, 2) if self.heads_last else x

    def inputs(self) -> list[Tensor]:
        keys = self.batch, self.kv_heads or self.heads, self.keys or self.length
        q = self.random(self.batch, self.heads, self.length, self.dim)
        k, v = self.random(*keys, self.dim), self.random(*keys, self.v_dim or self.dim)
        return [x.requires_grad_() for x in (q, k, v)]

    def d_o(self) -> Tensor:
        return self.random(self.batch, self.heads, self.length, self.v_dim or self.dim)

    def bias_table(self) -> Tensor | None:
        """The same at each call."""
        if not self.bias:
            return None
        torch.manual_seed(0)
        return self.random(1, self.heads, self.length, self.keys or self.length)

    def slopes(self) -> Tensor:
        return torch.exp2(-8 * torch.arange(1, self.heads + 1, device=DEVICE) / self.heads)

    def live_blocks(self) -> Tensor:
        """Windows of 512 tokens, and the last block of every 2048 as a column that all see."""
        starts = torch.arange(0, self.length, self.block, device=DEVICE)
        return (starts[:, None] // 512 == starts // 512) | ((starts + self.block) % 2048 == 0)

    def flop(self) -> tuple[float, float]:
        """Of the forward and the backward pass, over the pairs that are seen."""
        seen = self.window or (self.keys or self.length) / (1 + self.causal)
        if self.block:
            seen *= float(self.live_blocks().float().mean())
        each = 2 * self.batch * self.heads * self.length * seen
        v_dim = self.v_dim or self.dim
        return each * (self.dim + v_dim), each * (3 * self.dim + 2 * v_dim)


DENSE_SHAPES = [(4, 16, 4096, 128), (1, 16, 16384, 128), (4, 32, 4096, 64), (16, 12, 1024, 64)]
DENSE = [
    Case(*shape, causal=causal, heads_last=True)
    for shape in DENSE_SHAPES
    for causal in (False, True)
]
GROUPED = Case(2, 32, 4096, 128, kv_heads=8, causal=True)
WIDE = Case(2, 8, 4096, 256, kv_heads=4, causal=True)
LATENT = Case(2, 16, 4096, 192, v_dim=128, causal=True)
FURTHER = [replace(case, heads_last=True) for case in (GROUPED, WIDE, LATENT)]
DETERMINISTIC = [replace(case, deterministic=True) for case in (DENSE[1], DENSE[5], FURTHER[0])]
MODEL = [
    GROUPED,
    Case(2, 14, 2048, 64, kv_heads=2, causal=True),
    Case(1, 16, 4096, 128, kv_heads=1, causal=True),
    WIDE,
    LATENT,
    Case(128, 12, 197, 64),
    Case(128, 12, 128, 64),
    Case(2048, 4, 49, 32),
    Case(8, 8, 4096, 40, keys=77),
    Case(4, 12, 1024, 64, dtype=torch.float32, causal=True),
    Case(4, 16, 4096, 128, bias=True),
    Case(4, 32, 4096, 64, causal=True, dropout=0.1),
]
# No tile was chosen for these.
OTHER = [
    Case(32, 16, 512, 64),
    Case(32, 16, 512, 128, causal=True, heads_last=True),
    Case(16, 20, 777, 96, causal=True),
    Case(12, 16, 1500, 64, heads_last=True),
    Case(8, 32, 2048, 80),
    Case(8, 8, 2048, 256, causal=True),
    Case(4, 32, 3001, 128, kv_heads=8, causal=True, heads_last=True),
    Case(4, 24, 4096, 96),
    Case(2, 16, 5000, 256, kv_heads=2),
    Case(2, 32, 8191, 80, kv_heads=4, causal=True, heads_last=True),
    Case(1, 32, 12345, 64, kv_heads=8, causal=True),
    Case(1, 8, 32768, 128, kv_heads=1, causal=True),
    Case(256, 8, 77, 64, causal=True, heads_last=True),
    Case(256, 12, 50, 64, heads_last=True),
    Case(64, 16, 257, 80, heads_last=True),
    Case(64, 16, 256, 72),
    Case(4096, 8, 16, 64),
    Case(32, 32, 128, 128, kv_heads=8, causal=True, heads_last=True),
    Case(8, 8, 1024, 80, keys=77, heads_last=True),
    Case(2, 8, 2048, 128, dtype=torch.float32),
]
SCORES = [
    Case(2, 16, 8192, 128, causal=True, window=1024),
    Case(2, 16, 8192, 128, causal=True, softcap=30),
    Case(4, 32, 2048, 80, causal=True, alibi=True),
]
SPARSE = [Case(2, 16, 8192, 64, block=block) for block in (128, 64, 16)]
