"""Times the library's matrix products beside cuBLAS, after checking each result against it.

usage: python tools/bench/products.py [PART...]
"""

import itertools
from collections.abc import Callable

import torch
from timing import check, chosen_parts, race, randn, report, summarize

import kiln

Sizes = tuple[int, int, int]

# m, n, k; how a and b lie, where T is transposed; and the dtype.
PRODUCT_SET: list[tuple[Sizes, str, torch.dtype]] = [
    ((8192, 8192, 8192), "NN", torch.bfloat16),
    ((4096, 4096, 4096), "NT", torch.bfloat16),
    ((8192, 14336, 4096), "NT", torch.bfloat16),
    ((8192, 768, 768), "NN", torch.bfloat16),
    ((1024, 1024, 1024), "NN", torch.bfloat16),
    ((768, 768, 8192), "NN", torch.bfloat16),
    ((16, 14336, 4096), "NN", torch.bfloat16),
    ((8192, 50257, 768), "NN", torch.bfloat16),
    ((4096, 4096, 4096), "NN", torch.float32),
]
# The choice of tilings was fitted to none of these.
MODELS: dict[str, Sizes] = {
    "Qwen2.5-7B, down": (2048, 3584, 18944),
    "Qwen2.5-0.5B, up": (4096, 4864, 896),
    "Gemma-2-9B, keys": (512, 2048, 3584),
    "Phi-3-mini, qkv": (1536, 9216, 3072),
    "ViT-L/14, up": (8224, 4096, 1024),
    "Whisper-large, out": (1500, 1280, 1280),
    "T5-base, down": (640, 768, 3072),
    "Llama-3-70B, decoding": (64, 8192, 28672),
    "Mistral-7B, head": (8, 32000, 4096),
    "DeepSeek-V3, expert": (320, 2048, 7168),
    "SDXL, cross-attention": (616, 1280, 2048),
    "LoRA, rank 64": (8192, 64, 4096),
}


def factor(rows: int, columns: int, layout: str, dtype: torch.dtype) -> torch.Tensor:
    x = randn((rows, columns) if layout == "N" else (columns, rows)).to(dtype)
    return x if layout == "N" else x.T


def time_matmul(name: str, sizes: Sizes, layouts: str, dtype: torch.dtype) -> float:
    m, n, k = sizes
    a, b = factor(m, k, layouts[0], dtype), factor(k, n, layouts[1], dtype)
    c, theirs = a.new_empty(m, n), a @ b
    matmul = kiln.kernel("matmul")
    matmul(a, b, c)
    check(c, theirs)
    times = race(lambda: matmul(a, b, c), lambda: torch.mm(a, b, out=theirs), rounds=3)
    return report(f"{name} {m} x {n} x {k} {layouts}", "cuBLAS", times, 2 * m * n * k)


def product_set() -> None:
    ratios = [time_matmul(str(case[2]).removeprefix("torch."), *case) for case in PRODUCT_SET]
    summarize("The product set", ratios)


def models() -> None:
    cases = itertools.product(MODELS.items(), ["NN", "NT", "TN", "TT"])
    ratios = [time_matmul(*model, layouts, torch.bfloat16) for model, layouts in cases]
    summarize("Shapes from models", ratios)


def fp8() -> None:
    m, n, k = 8192, 4096, 4096
    a, b = factor(m, k, "N", torch.float8_e4m3fn), factor(k, n, "T", torch.float8_e4m3fn)
    c, scaled_matmul = randn((m, n)), kiln.kernel("scaled_matmul")
    for name, rows, columns in [("tensor", 1, 1), ("row", m, n)]:
        scales = [torch.rand(shape, device="cuda") + 0.5 for shape in [(rows, 1), (1, columns)]]

        def ours(scales: list[torch.Tensor] = scales) -> None:
            scaled_matmul(a, b, c, *scales)

        def peer(scales: list[torch.Tensor] = scales) -> torch.Tensor:
            return torch._scaled_mm(a, b, scales[0], scales[1], out_dtype=torch.bfloat16)

        ours()
        check(c, peer())
        report(f"FP8, a scale for each {name}", "torch._scaled_mm", race(ours, peer), 2 * m * n * k)


def int4() -> None:
    m, n, k = 16, 14336, 4096
    levels = torch.randint(-8, 8, (n, k), device="cuda")
    a, c, scales = randn((m, k)), randn((m, n)), randn((k // 128, n))
    halves = (levels + 8).to(torch.uint8).view(n, -1, 2, 128)
    packed = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
    weights = levels.to(a.dtype) * scales.T.repeat_interleave(128, 1)
    int4_matmul = kiln.kernel("int4_matmul")
    int4_matmul(a, packed, scales, c)
    check(c, a @ weights.T)
    times = race(lambda: int4_matmul(a, packed, scales, c), lambda: a @ weights.T)
    report(f"4-bit weights {m} x {n} x {k}", "cuBLAS in bf16", times, 2 * m * n * k)


def groups() -> None:
    m, n, k, experts = 16384, 2048, 4096, 16
    counts = torch.randint(experts, (m,), device="cuda").bincount(minlength=experts)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    a, b, c = randn((m, k)), randn((experts, n, k)).mT, randn((m, n))
    grouped_matmul = kiln.kernel("grouped_matmul")
    grouped_matmul(a, b, c, offsets)
    ends = offsets[1:].clone()
    check(c, torch._grouped_mm(a, b, ends))
    times = race(lambda: grouped_matmul(a, b, c, offsets), lambda: torch._grouped_mm(a, b, ends))
    report(f"{experts} groups, {m} x {n} x {k}", "torch._grouped_mm", times, 2 * m * n * k)


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part for part in (product_set, models, fp8, int4, groups)
}

if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        PARTS[chosen]()
