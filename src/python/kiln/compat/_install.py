"""Offers the stand-ins under their originals' import names."""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from kiln._errors import Error
from kiln._imports import when_imported
from kiln.compat import flash_attn, flash_attn_triton, sparse_attention

# The release whose behaviour is followed. Models check it before they choose their arguments.
_FLASH_ATTN_VERSION = "2.8.4"

_SPARSE = "deepspeed.ops.sparse_attention"
# These have no kernels. An installed DeepSpeed supplies them, and they then run on Kiln's.
_LEFT_TO_DEEPSPEED = {
    "BertSparseSelfAttention": "bert_sparse_self_attention",
    "SparseAttentionUtils": "sparse_attention_utils",
}


def _offer(name: str, contents: ModuleType, submodules: dict[str, ModuleType]) -> ModuleType:
    package = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(package).update(submodules, **{key: getattr(contents, key) for key in contents.__all__})
    sys.modules[name] = package
    sys.modules.update({f"{name}.{key}": module for key, module in submodules.items()})
    return package


def _from_deepspeed(name: str) -> object:
    if name not in _LEFT_TO_DEEPSPEED:
        raise AttributeError(f"module '{_SPARSE}' has no attribute '{name}'")
    importlib.import_module("deepspeed.ops")
    return getattr(importlib.import_module(f"{_SPARSE}.{_LEFT_TO_DEEPSPEED[name]}"), name)


def _offer_sparse_attention() -> None:
    names = ("matmul", "softmax", "sparse_self_attention", "sparsity_config")
    package = _offer(_SPARSE, sparse_attention, dict.fromkeys(names, sparse_attention))
    vars(package)["__getattr__"] = _from_deepspeed

    def adopt(ops: ModuleType) -> None:
        vars(ops)["sparse_attention"] = package
        package.__path__ = [os.path.join(folder, "sparse_attention") for folder in ops.__path__]

    when_imported("deepspeed.ops", adopt)


def install() -> None:
    """Makes `flash_attn` and `deepspeed.ops.sparse_attention` give Kiln's, in this process.

    Call it before importing the code that uses them.
    """
    if "flash_attn" in sys.modules:
        if sys.modules.get("flash_attn.flash_attn_interface") is flash_attn:
            return
        raise Error(
            "install: flash_attn is already imported, so its users would keep it; "
            "call kiln.compat.install() before importing them"
        )
    submodules = {"flash_attn_interface": flash_attn, "flash_attn_triton": flash_attn_triton}
    vars(_offer("flash_attn", flash_attn, submodules))["__version__"] = _FLASH_ATTN_VERSION
    _offer_sparse_attention()
