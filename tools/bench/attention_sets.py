"""Times both passes of attention beside the fastest peer on a GPU, after checking the results.

usage: python tools/bench/attention_sets.py [SET [NUMBER...]]...

The sets are dense, further, deterministic, model, other, scores and sparse. Numbers choose among a
set's cases, from 0. The first three run beside FlashAttention-4 where the package flash-attn-4 is
installed, and else beside cuDNN. Results with dropout are not checked.
"""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import attention_cases as cases
import torch
from attention_cases import Case
from timing import Run, check, race, report, summarize
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import kiln.torch

Attend = Callable[..., Tensor]
Peers = Iterator[tuple[str, Attend]]
Times = tuple[float, float]

PASSES = ("forward", "backward")
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "torch's efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# For each size of block: a program's own tokens, and those of a step.
FLEX_TILES = {128: [(64, 64)], 64: [(64, 64), (64, 32)], 16: [(64, 64), (64, 32), (16, 16)]}


def with_kiln(case: Case) -> Attend:
    return functools.partial(
        kiln.torch.attention,
        bias=case.bias_table(),
        causal=case.causal,
        alibi_slopes=case.slopes() if case.alibi else None,
        window=(case.window, 0) if case.window else None,
        softcap=case.softcap,
        block_layout=kiln.torch.BlockLayout(case.live_blocks(), case.block) if case.block else None,
        dropout=case.dropout,
        deterministic=case.deterministic,
    )


def with_sdpa(case: Case, backend: SDPBackend) -> Attend:
    options = case.bias_table(), case.dropout, case.causal

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, *options, enable_gqa=bool(case.kv_heads))

    return attend


def torch_backends(case: Case) -> Peers:
    return ((name, with_sdpa(case, backend)) for name, backend in BACKENDS.items())


def flash_attention_4(case: Case) -> Peers:
    """Its usual backward pass is also the peer of Kiln's deterministic one."""
    try:
        flash = importlib.import_module("flash_attn.cute").flash_attn_func
    except ImportError as error:
        print(f"cuDNN stands in for FlashAttention-4: {error}", flush=True)
        yield "cuDNN", with_sdpa(case, BACKENDS["cuDNN"])
        return

    def attend(*inputs: Tensor) -> Tensor:
        o: Tensor = flash(*(x.transpose(1, 2) for x in inputs), causal=case.causal)[0]
        return o.transpose(1, 2)

    yield "FlashAttention-4", attend


def flex_mods(case: Case) -> tuple[Any, Any]:
    """The score function and the mask function."""
    if block := case.block:
        live = case.live_blocks()
        return None, lambda _b, _h, i, j: live[i // block, j // block]
    if window := case.window:
        return None, lambda _b, _h, i, j: (i >= j) & (i - j <= window)
    if cap := case.softcap:
        return lambda s, _b, _h, _i, _j: cap * torch.tanh(s / cap), lambda _b, _h, i, j: i >= j
    slopes = case.slopes()
    return lambda s, _b, h, i, j: s + slopes[h] * (j - i), lambda _b, _h, i, j: i >= j


def with_flex(case: Case, mask_block: int, options: dict[str, int]) -> Attend:
    torch.compiler.reset()
    score_mod, mask_mod = flex_mods(case)
    mask = create_block_mask(
        mask_mod, None, None, case.length, case.length, cases.DEVICE, mask_block
    )
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=score_mod, block_mask=mask, kernel_options=options)


def narrow_default_tiles(own: int) -> contextlib.AbstractContextManager[object]:
    """Whatever the options say, Inductor needs its default tiles to divide the mask's blocks."""
    from torch._inductor.choices import InductorChoices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig

    narrow = [FlexBwDConfig(16, 16, 16, 16, 3, 4 if own > 16 else 1)]
    return mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", return_value=narrow)


def flex(case: Case) -> Peers:
    """With its default tiles, and for a block layout with smaller ones too."""
    # Otherwise a compiled backward pass cannot be run twice.
    with torch._functorch.config.patch(donated_buffer=False):
        yield "Flex", with_flex(case, 128, {})
        for own, step in FLEX_TILES.get(case.block, []):
            options = {"fwd_BLOCK_M": own, "bwd_BLOCK_N1": own, "bwd_BLOCK_M2": own}
            options |= {"fwd_BLOCK_N": step, "bwd_BLOCK_M1": step, "bwd_BLOCK_N2": step}
            with narrow_default_tiles(own):
                yield f"Flex, tiles {own} x {step}", with_flex(case, max(case.block, own), options)


class Set(NamedTuple):
    cases: list[Case]
    peers: Callable[[Case], Peers]


SETS = {
    "dense": Set(cases.DENSE, flash_attention_4),
    "further": Set(cases.FURTHER, flash_attention_4),
    "deterministic": Set(cases.DETERMINISTIC, flash_attention_4),
    "model": Set(cases.MODEL, torch_backends),
    "other": Set(cases.OTHER, torch_backends),
    "scores": Set(cases.SCORES, flex),
    "sparse": Set(cases.SPARSE, flex),
}


def passes(attend: Attend, inputs: list[Tensor], d_o: Tensor) -> tuple[list[Run], list[Tensor]]:
    """A run for each pass, and their results."""
    o = attend(*inputs)
    backward = functools.partial(torch.autograd.grad, o, inputs, d_o, retain_graph=True)
    return [functools.partial(attend, *inputs), backward], [o, *backward()]


def measure(name: str, case: Case) -> list[float]:
    """Kiln's speed in each pass, over the peer that is fastest in that pass."""
    inputs, d_o = case.inputs(), case.d_o()
    ours, results = passes(with_kiln(case), inputs, d_o)
    times: dict[str, list[Times]] = {}
    for peer, attend in SETS[name].peers(case):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                theirs, expected = passes(attend, inputs, d_o)
        except RuntimeError as error:
            print(f"  {peer} does not run {case}: {str(error)[:200]}", flush=True)
            continue
        if not case.dropout:
            for pair in zip(results, expected, strict=True):
                check(*pair)
        times[peer] = [race(*runs, rounds=3) for runs in zip(ours, theirs, strict=True)]
    if not times:
        raise RuntimeError(f"no peer runs {case}")
    best = [min((both[i][1], peer, both[i]) for peer, both in times.items()) for i in range(2)]
    speeds = [
        report(f"{name} {case}, {direction}", peer, pair, flop)
        for direction, (_, peer, pair), flop in zip(PASSES, best, case.flop(), strict=True)
    ]
    if case.block:
        total = sum(pair[0] for *_, pair in best), sum(pair[1] for *_, pair in best)
        report(f"{name} {case}, both passes", "Flex, best tiles", total, sum(case.flop()))
    return speeds


def chosen_cases(words: list[str]) -> dict[str, list[Case]]:
    chosen: dict[str, list[Case]] = {}
    name = ""
    for word in words or SETS:
        if word in SETS:
            name, chosen[word] = word, []
        elif not name or not word.isdecimal():
            raise SystemExit(f"unknown set {word!r}; there are {', '.join(SETS)}")
        elif int(word) < len(SETS[name].cases):
            chosen[name].append(SETS[name].cases[int(word)])
        else:
            raise SystemExit(f"the set {name!r} has cases 0 to {len(SETS[name].cases) - 1}")
    return {name: some or SETS[name].cases for name, some in chosen.items()}


def main(words: list[str]) -> None:
    chosen = chosen_cases(words)
    print(torch.cuda.get_device_name(), flush=True)
    for name, some in chosen.items():
        speeds = [measure(name, case) for case in some]
        for direction, ratios in zip(PASSES, zip(*speeds, strict=True), strict=True):
            summarize(f"{name}, {len(some)} cases, {direction}", list(ratios))


if __name__ == "__main__":
    main(sys.argv[1:])
