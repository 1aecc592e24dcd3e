"""What the 8-bit optimizers need to know of bitsandbytes beyond its format."""

import sys
from typing import Any

import torch

BLOCK = 256
NESTED = "__bnb_optimizer_quant_state__"


def unnested(state: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = state.get(NESTED, {})
    return {key: value for key, value in state.items() if key != NESTED} | own


def overrides_of(parameter: torch.Tensor) -> dict[str, Any]:
    """The settings that GlobalOptimManager holds for it, as StableEmbedding asks for 32 bits."""
    module = sys.modules.get("bitsandbytes.optim.optimizer")
    if module is None:
        return {}
    manager = module.GlobalOptimManager.get_instance()
    settings = dict(manager.pid2config.get(id(parameter), {}))
    for owner, name, config in manager.module_weight_config_triple:
        if getattr(owner, name, None) is parameter:
            settings |= config
    return settings


def in_logical_order(moment: torch.Tensor, saved_on: str | None) -> torch.Tensor:
    """bitsandbytes gives a moment its parameter's strides, but its CUDA kernels ignore them."""
    if saved_on == "cuda" and not moment.is_contiguous():
        axes = sorted(range(moment.ndim), key=moment.stride, reverse=True)
        return moment.permute(axes).contiguous().view(moment.shape)
    return moment.contiguous()


def possible_back_ends(state: dict[str, Any]) -> set[str]:
    """Those in whose order each block of a parameter's codes has its largest at an end level."""
    possible = {"cpu", "cuda"}
    for number, ends in (("1", (0, 255)), ("2", (255, 255))):
        codes, scales = state.get("state" + number), state.get("absmax" + number)
        if codes is None or scales is None or codes.is_contiguous():
            continue
        whole = min(codes.numel() // BLOCK, len(scales))
        has_largest = scales[:whole].isfinite() & (scales[:whole] > 1e-30)
        for back_end in sorted(possible):
            blocks = in_logical_order(codes, back_end).view(-1)[: whole * BLOCK].view(whole, BLOCK)
            if not ((blocks == ends[0]) | (blocks == ends[1])).any(1)[has_largest].all():
                possible.remove(back_end)
    return possible
