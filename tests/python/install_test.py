"""kiln.compat.install() takes nothing away from other packages."""

import importlib.metadata
import importlib.util
import sys
from types import SimpleNamespace

import pytest
from helpers import run_python

import kiln.compat

# The original's structure: its kernels need a compiled extension, and the rest does not.
ORIGINAL = {
    "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_func, cached",
    "flash_attn/flash_attn_interface.py": "import extension\nflash_attn_func = cached = 'theirs'",
    "flash_attn/bert_padding.py": "pad_input = 'theirs'",
    "flash_attn/modules/mha.py": "from flash_attn import flash_attn_func",
    "flash_attn-2.7.1.dist-info/METADATA": "Name: flash_attn\nVersion: 2.7.1",
}


@pytest.fixture
def original(tmp_path, monkeypatch):
    for name, text in ORIGINAL.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("original", "installed")
def test_what_kiln_does_not_replace_comes_from_the_original(monkeypatch):
    monkeypatch.setitem(sys.modules, "extension", SimpleNamespace())
    from flash_attn import bert_padding, cached, flash_attn_func, flash_attn_interface
    from flash_attn.modules import mha

    assert bert_padding.pad_input == cached == flash_attn_interface.cached == "theirs"
    for module in (mha, flash_attn_interface, kiln.compat.flash_attn):
        assert module.flash_attn_func is flash_attn_func
    assert importlib.metadata.version("flash-attn") == "2.7.1"


@pytest.mark.usefixtures("original", "installed")
def test_an_original_without_its_extension_still_gives_the_rest():
    import flash_attn
    from flash_attn import bert_padding

    assert bert_padding.pad_input == "theirs"
    with pytest.raises(AttributeError, match=r"the original failed: .*'extension'"):
        _ = flash_attn.flash_attn_interface.cached


@pytest.mark.usefixtures("installed")
def test_with_no_original_the_package_answers_the_usual_probes():
    import flash_attn
    from flash_attn import bert_padding
    from flash_attn.bert_padding import unpad_input

    assert (
        unpad_input is bert_padding.unpad_input is kiln.compat.flash_attn.bert_padding.unpad_input
    )
    for name in ("flash_attn", "flash_attn.bert_padding", "flash_attn.flash_attn_triton"):
        assert importlib.util.find_spec(name).name == name
    assert importlib.util.find_spec("flash_attn.cute") is None
    for name in ("flash_attn", "flash-attn"):
        assert importlib.metadata.version(name) == flash_attn.__version__
    assert importlib.metadata.packages_distributions()["flash_attn"] == ["kiln-jit"]
    assert "flash_attn_func" in flash_attn.__all__
    assert not hasattr(flash_attn, "unheard_of")


@pytest.mark.usefixtures("installed")
def test_deepspeeds_own_modules_import_and_use_kilns_classes():
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("it needs DeepSpeed")
    from deepspeed.ops.sparse_attention.sparse_attention_utils import SparseAttentionUtils

    package = sys.modules["deepspeed.ops.sparse_attention"]
    assert package.SparseAttentionUtils is SparseAttentionUtils
    layer = package.BertSparseSelfAttention(SimpleNamespace(hidden_size=64, num_attention_heads=4))
    assert type(layer.sparse_self_attention) is kiln.compat.sparse_attention.SparseSelfAttention


def test_transformers_imports_its_models_after_install(tmp_path):
    pytest.importorskip("transformers")
    script = """
        import transformers.utils, kiln.compat
        kiln.compat.install()
        from transformers import LlamaForCausalLM
        print(transformers.utils.is_flash_attn_2_available())
    """
    assert run_python(script, tmp_path) == "False"
