"""Makes attn_implementation="kiln", and Kiln's optimizers, work in Hugging Face transformers.

_models      which models are accepted, and `_keywords` which of their arguments
_masks       what transformers gets when it asks for a mask: a `_lazy_mask`
_documents   packed documents
_forward     the attention function
_batching    continuous batching
_trainer     the optimizers' names
"""

from types import ModuleType

from kiln._imports import when_imported
from kiln.torch._transformers import _batching, _documents, _masks, _models, _trainer
from kiln.torch._transformers._forward import forward


def _add_attention(modeling: ModuleType) -> None:
    # An old transformers lacks this, and must still import.
    if hasattr(modeling, "AttentionInterface"):
        for name in _models.IMPLEMENTATIONS:
            modeling.AttentionInterface.register(name, forward)
    _models.register(modeling.PreTrainedModel)


def _add_masks(masking: ModuleType) -> None:
    _masks.register(masking)
    _documents.register(masking)


def register() -> None:
    """Takes effect when transformers loads, which takes seconds that others should not pay."""
    when_imported("transformers.modeling_utils", _add_attention)
    when_imported("transformers.masking_utils", _add_masks)
    batching = "transformers.generation.continuous_batching"
    when_imported(f"{batching}.continuous_api", _batching.keep_the_implementation)
    when_imported(f"{batching}.initialization", _batching.offer_block_tables)
    when_imported("transformers.training_args", _trainer.register_names)
    when_imported("transformers.hf_argparser", _trainer.register_choices)
    when_imported("transformers.trainer", _trainer.register_classes)
