"""Makes attn_implementation="kiln" work in Hugging Face transformers."""

import functools
from types import ModuleType
from typing import Any

from kiln._imports import when_imported
from kiln.torch._transformers import _masks, _models
from kiln.torch._transformers._forward import forward


def _add_attention(modeling: ModuleType) -> None:
    # An old transformers lacks these, and must still import.
    if hasattr(modeling, "AttentionInterface"):
        modeling.AttentionInterface.register("kiln", forward)
    base = modeling.PreTrainedModel
    if not hasattr(base, "get_correct_attn_implementation"):
        return
    choose, finish = base.get_correct_attn_implementation, base.post_init

    # transformers checks a model against its own implementations alone, and has no hook for others.
    @functools.wraps(choose)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = choose(model, *args, **kwargs)
        if chosen == "kiln":
            _models.require_support(model)
            _models.study(model)
        return chosen

    # A new model has no layers yet when it chooses.
    @functools.wraps(finish)
    def finished(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.config._attn_implementation == "kiln":
            _models.study(model)
        return finish(model, *args, **kwargs)

    base.get_correct_attn_implementation, base.post_init = checked, finished


def register() -> None:
    """Takes effect when transformers loads, which takes seconds that others should not pay."""
    when_imported("transformers.modeling_utils", _add_attention)
    when_imported("transformers.masking_utils", _masks.register)
