"""The attention function that transformers calls."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kiln
from kiln._errors import ArgumentError, CompileError
from kiln.torch._attend import attend, dropout_of
from kiln.torch._flex.attention import attend_with_functions
from kiln.torch._flex.block_mask import MaskMod
from kiln.torch._operator import of_one_dtype
from kiln.torch._scalars import integer
from kiln.torch._transformers import _batching, _documents
from kiln.torch._transformers._keywords import require_harmless
from kiln.torch._transformers._lazy_mask import LazyMask, additive
from kiln.torch._transformers._models import NAME, traits_of

Options = dict[str, Any]

# How many columns of the weights one call gives.
_COLUMNS = 64


def _by_options(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """[batch, queries, heads, dim]. Offsets count through the whole batch."""
    batch = q.shape[0]
    if "k_lengths" in options:
        if not torch.is_grad_enabled() and options["dropout"] is None:
            return _from_cache(q, k, v, options)
        # They only spare reading what the mask hides.
        options = {key: x for key, x in options.items() if key != "k_lengths"}
    if "q_offsets" not in options or batch == 1:
        return attend(NAME, q, k, v, heads_last=True, **options)[0]
    joined = [x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (q, k, v)]
    o, _ = attend(NAME, *joined, heads_last=True, **options)
    return o.view(batch, q.shape[2], *o.shape[2:])


def _from_cache(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """It has no gradient."""
    q, k, v = of_one_dtype(q, k, v)
    o = q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[3]))
    named = {key: x for key, x in options.items() if key != "deterministic"}
    kiln.kernel("attention")(q, k, v, o.transpose(1, 2), **named)
    return o


def _by_function(q: Tensor, k: Tensor, v: Tensor, options: Options, shows: MaskMod) -> Tensor:
    cap = options["softcap"]
    score = (lambda s, *_: cap * torch.tanh(s / cap)) if cap else None
    extras = {key: options[key] for key in ("sinks", "dropout") if options[key] is not None}
    o, _ = attend_with_functions(
        of_one_dtype(q, k, v), options["scale"], score, shows, None, extras
    )
    return o.transpose(1, 2).contiguous()


def _with_mask(options: Options, shown: Tensor) -> Options:
    return options | {"mask": shown & options["mask"] if "mask" in options else shown}


def _unmasked(module: Any, q: Tensor, k: Tensor, keywords: Options, is_known: bool) -> Options:
    """With no mask, the layer itself says what a query sees."""
    is_causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if is_causal is None:
        # A layer that does not say has been given every causal mask.
        is_causal = getattr(module, "is_causal", not is_known)
    options: Options = {"causal": is_causal and q.shape[2] > 1}
    # Some encoders name a window and then, under "eager" too, do not use it.
    if window is not None and (is_causal or not is_known):
        reach = integer(NAME, "sliding_window", window) - 1
        if reach + 1 < k.shape[2]:
            options |= {"window_left": reach, "window_right": reach}
    return options


def _offsets(keywords: Options, device: torch.device) -> tuple[Tensor, Tensor] | None:
    names = "cu_seq_lens_q", "cu_seq_lens_k"
    if all(keywords.get(name) is None for name in names):
        return None
    first, second = (_documents.offsets_of(name, keywords.get(name), device) for name in names)
    if first.shape[0] != second.shape[0]:
        raise ArgumentError(f"{NAME}: 'cu_seq_lens_q' and 'cu_seq_lens_k' differ in length")
    return first, second


def _numbers(
    q: Tensor, k: Tensor, offsets: tuple[Tensor, Tensor] | None, seq_idx: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """The document of each query, and of each key."""
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if offsets is not None:
        rows = _documents.by_offsets(offsets[0], batch, queries)
        return rows, _documents.by_offsets(offsets[1], batch, keys)
    if seq_idx is None:
        return None
    if seq_idx.shape != (batch, queries) or keys != queries:
        raise ArgumentError(f"{NAME}: argument 'seq_idx' needs 'cu_seq_lens_q' and '_k' here")
    return seq_idx.to(q.device), seq_idx.to(q.device)


def _plan(
    q: Tensor, k: Tensor, mask: Any, options: Options, keywords: Options
) -> Callable[[Tensor, Options], Tensor]:
    """Gives a function of the values, and of options that override these."""
    lazy, plain = None, options
    if mask is not None and mask.shape[-1] > k.shape[2]:
        mask = mask[..., : k.shape[2]]
    if isinstance(mask, LazyMask):
        if mask.made is None and mask.shape == (q.shape[0], 1, q.shape[2], k.shape[2]):
            lazy, plain = mask, options | (mask.options or {})
        else:
            mask = additive(mask)
    if lazy is None and mask is not None:
        bias = options["bias"]
        added = mask if bias is None else bias + mask
        plain = options | ({"mask": mask} if mask.dtype == torch.bool else {"bias": added})
    is_said = lazy is None or lazy.options is not None

    offsets = _offsets(keywords, q.device)
    if offsets is not None and is_said and "mask" not in plain and plain["bias"] is None:
        plain |= {"q_offsets": offsets[0], "k_offsets": offsets[1]}
        plain |= {f"max_{x}_len": keywords.get(f"max_length_{x}") for x in "qk"}
        numbers = None
    else:
        numbers = _numbers(q, k, offsets, keywords.get("seq_idx"))

    def by_tensors(v: Tensor, changes: Options) -> Tensor:
        whole = plain if lazy is None or is_said else _with_mask(plain, lazy.evaluate())
        if numbers is not None:
            whole = _with_mask(whole, numbers[0][:, None, :, None] == numbers[1][:, None, None])
        return _by_options(q, k, v, whole | changes)

    # A model's bias is a tensor of queries by keys already.
    needs_tensors = options["bias"] is not None or options["deterministic"]
    if lazy is None or needs_tensors or (is_said and numbers is None):
        return by_tensors
    function = lazy.function

    def shows(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        result = function(b, h, i, j)
        return result if numbers is None else result & (numbers[0][b, i] == numbers[1][b, j])

    def by_function(v: Tensor, changes: Options) -> Tensor:
        try:
            return _by_function(q, k, v, options | changes, shows)
        except CompileError as error:
            if ": flex_attention: " not in str(error):
                raise
            problem = f"{NAME} makes this mask a tensor of queries by keys, which is slow: {error}"
            warnings.warn(problem, stacklevel=2)
        return by_tensors(v, changes)

    return by_function


def _weights(k: Tensor, attend_to: Callable[[Tensor, Options], Tensor]) -> Tensor:
    """Before dropout. The kernel stores none, but gives them when the values are an identity."""
    keys = torch.arange(k.shape[2], device=k.device)[:, None]
    parts = []
    for start in range(0, k.shape[2], _COLUMNS):
        identity = (keys == torch.arange(start, start + _COLUMNS, device=k.device)).to(k.dtype)
        parts.append(attend_to(identity.expand(*k.shape[:2], -1, -1), {"dropout": None}))
    return torch.cat(parts, dim=3)[..., : k.shape[2]].transpose(1, 2)


def forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    traits = traits_of(getattr(module, "config", None))
    is_batched = _batching.is_batched(keywords)
    require_harmless(keywords, traits, is_batched)
    if is_batched:
        _batching.require_usual_mask(attention_mask)
    if query.dtype != value.dtype or key.dtype != value.dtype:
        # Under autocast, a rotary embedding leaves the query and the key wider than the value.
        query, key = query.to(value.dtype), key.to(value.dtype)
    sinks = keywords.get("s_aux", keywords.get("sinks"))
    options: Options = {
        "bias": keywords.get("position_bias"),
        "scale": scaling,
        "softcap": keywords.get("softcap"),
        "sinks": None if sinks is None else sinks.flatten().float(),
        "dropout": dropout_of(NAME, "dropout", dropout),
        "deterministic": keywords.get("deterministic"),
    }
    if is_batched and keywords.get("block_table") is not None:
        key, value, pages = _batching.appended(module, key, value, keywords)
        return _from_cache(query.transpose(0, 2), key, value, options | pages).transpose(0, 1), None
    if is_batched:
        key, value, keywords = _batching.requests(module, key, value, keywords)
    if attention_mask is None or is_batched:
        attention_mask = None
        options |= _unmasked(module, query, key, keywords, traits is not None)
    attend_to = _plan(query, key, attention_mask, options, keywords)
    o = attend_to(value, {})
    return o, _weights(key, attend_to) if keywords.get("output_attentions") else None
