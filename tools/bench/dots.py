"""Times textbook products in FP8, int8, f32 and TF32 beside torch's, and checks both against f64.

usage: python tools/bench/dots.py [PART...]
"""

from collections.abc import Callable
from pathlib import Path

import torch
from timing import Run, chosen_parts, race, report

import kiln

TOKENS, WIDTH = 8192, 4096


def load(name: str) -> Callable[..., object]:
    return kiln.load(Path(__file__).parent / "kernels" / "typed_linear.kiln", name)


def normal(rows: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.randn(rows, WIDTH, device="cuda").to(dtype)


def error_of(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def compare(
    name: str,
    ours: Run,
    result: torch.Tensor,
    peer: Callable[[], torch.Tensor],
    exact: torch.Tensor,
    most_error: float,
) -> None:
    ours()
    error = error_of(result, exact)
    print(f"{name}: relative error {error:.2e}, and cuBLAS's {error_of(peer(), exact):.2e}")
    if not error <= most_error:
        raise ArithmeticError(f"wrong result: the relative error is {error}")
    report(name, "cuBLAS", race(ours, peer), 2 * result.numel() * WIDTH)


def scaled_mm(x: torch.Tensor, w: torch.Tensor) -> Callable[[], torch.Tensor]:
    one = torch.ones((), device="cuda")
    return lambda: torch._scaled_mm(x, w.T, one, one, out_dtype=torch.bfloat16)


def fp8() -> None:
    kernel = load("fp8")
    x, w = normal(TOKENS, torch.float8_e4m3fn), normal(WIDTH, torch.float8_e4m3fn)
    y = torch.empty(TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    compare("FP8", lambda: kernel(x, w, y), y, scaled_mm(x, w), x.double() @ w.double().T, 2e-3)


def fp8_blocks() -> None:
    """The peer has one scale for each tensor, so only its time counts."""
    kernel = load("fp8_blocks")
    x, w = normal(TOKENS, torch.float8_e4m3fn), normal(WIDTH, torch.float8_e4m3fn)
    y = torch.empty(TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    x_scales = torch.rand(WIDTH // 128, TOKENS, device="cuda") + 0.5
    w_scales = torch.rand(WIDTH // 128, WIDTH // 128, device="cuda") + 0.5
    wide_x = x.double() * x_scales.T.repeat_interleave(128, 1)
    wide_w = w.double() * w_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    compare(
        "FP8 with block scales, beside none",
        lambda: kernel(x, w, x_scales, w_scales, y),
        y,
        scaled_mm(x, w),
        wide_x @ wide_w.T,
        2e-3,
    )


def int8() -> None:
    kernel = load("int8")
    x, w = (
        torch.randint(-128, 128, (rows, WIDTH), device="cuda", dtype=torch.int8)
        for rows in (TOKENS, WIDTH)
    )
    y = torch.empty(TOKENS, WIDTH, device="cuda", dtype=torch.int32)
    exact = x.double() @ w.double().T
    compare("int8", lambda: kernel(x, w, y), y, lambda: torch._int_mm(x, w.T), exact, 0)


def single(name: str, in_tf32: bool, most_error: float) -> None:
    kernel = load("single")
    x, w, y = (normal(WIDTH, torch.float32) for _ in range(3))
    torch.backends.cuda.matmul.allow_tf32 = in_tf32
    exact = x.double() @ w.double().T
    compare(name, lambda: kernel(x, w, y, in_tf32), y, lambda: x @ w.T, exact, most_error)


PARTS: dict[str, Callable[[], None]] = {
    "fp8": fp8,
    "fp8_blocks": fp8_blocks,
    "int8": int8,
    "f32": lambda: single("f32", False, 1e-6),
    "tf32": lambda: single("TF32", True, 1e-3),
}

if __name__ == "__main__":
    for chosen in chosen_parts(PARTS):
        PARTS[chosen]()
