"""Each architecture, built tiny, gives the logits, gradients and text of "eager"."""

import pytest
import torch

import kiln
from kiln.torch._transformers import _batching

transformers = pytest.importorskip("transformers")
tiny = pytest.importorskip("architectures")

DECODERS = """apertus arcee biogpt bitnet cohere cohere2 deepseek_v3 doge ernie4_5 exaone4 gemma
gemma2 gemma3_text gemma4_text glm4 gpt2 gpt_bigcode gpt_neox gpt_oss granite granitemoe helium
lfm2 llama llama4_text ministral mistral mixtral nemotron olmo2 olmo3 olmoe opt persimmon phi phi3
phimoe qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm starcoder2"""
TRAINING = (tiny.full, tiny.padded)
GENERATION = (tiny.generated, tiny.generated_statically)
KINDS = {
    "AutoModelForCausalLM": (DECODERS, (*TRAINING, tiny.packed, *GENERATION)),
    "AutoModelForSeq2SeqLM": ("bart t5", (*TRAINING, *GENERATION)),
    "AutoModelForMaskedLM": ("bert distilbert modernbert roberta", TRAINING),
}
# transformers 5.17 fails there under "eager" too.
BROKEN = {("llama4_text", tiny.generated_statically)}


def config_of(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return tiny.tiny_config(name)


@pytest.mark.parametrize(
    ("name", "auto"), [(name, auto) for auto in KINDS for name in KINDS[auto][0].split()]
)
def test_an_architecture_matches_eager(name, auto, device):
    ours, eager = tiny.twins(getattr(transformers, auto), config_of(name), device)
    for use in KINDS[auto][1]:
        if (name, use) not in BROKEN:
            before = kiln.stats()["launches"]
            tiny.assert_alike(use(ours), use(eager))
            assert kiln.stats()["launches"] > before


@pytest.mark.skipif(transformers.__version__ < "5.17", reason="it needs transformers 5.17")
@pytest.mark.parametrize("name", ["gpt_oss", "llama4_text", "opt", "bert"])
def test_offsets_separate_documents_in_a_model_that_ignores_position_ids(name):
    model = (
        transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    )
    ours, _ = tiny.twins(model, config_of(name), "cpu")
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batches = [collate([{"input_ids": [x] * 3}, {"input_ids": [5, 6, 7, 8]}]) for x in (3, 4)]
    first, second = (ours(**batch).logits[0] for batch in batches)
    assert not torch.allclose(first[:3], second[:3])
    tiny.assert_alike(first[3:], second[3:])


@pytest.mark.skipif(transformers.__version__ < "5.17", reason="it needs transformers 5.17")
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.usefixtures("installed")
def test_continuous_batching_writes_what_each_prompt_gets_alone(name, device, monkeypatch):
    appends, appended = [], _batching.appended
    monkeypatch.setattr(_batching, "appended", lambda *x: appends.append(1) or appended(*x))
    ours, eager = tiny.twins(transformers.AutoModelForCausalLM, config_of(name), device)
    prompts = [torch.randint(3, tiny.VOCABULARY, (n,)).tolist() for n in (3, 45, 7, 20)]
    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None}
    alone = [eager.generate(torch.tensor([x], device=device), **options) for x in prompts]
    expected = [x[0, -12:].tolist() for x in alone]
    assert tiny.continuously_batched(ours, prompts, 12) == expected
    # Experts in float32 cannot be captured.
    if device == "cuda" and name != "gpt_oss":
        assert tiny.continuously_batched(ours, prompts, 12, use_cuda_graph=True) == expected
    # It decodes from the pages where no layer has a window, and stays Kiln beside flash_attn.
    assert bool(appends) == (name == "llama")
    assert ours.config._attn_implementation == "kiln"


@pytest.mark.skipif(transformers.__version__ < "5.17", reason="it needs transformers 5.17")
def test_continuous_batching_refuses_a_layer_that_makes_its_own_mask():
    ours, _ = tiny.twins(transformers.AutoModelForCausalLM, config_of("doge"), "cpu")
    results = ours.generate_batch(
        [[3, 4, 5]],
        generation_config=transformers.GenerationConfig(max_new_tokens=2, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=32, max_batch_tokens=32
        ),
        progress_bar=False,
    )
    (result,) = results.values()
    assert "through a layer that makes its own mask" in result.error
    assert not result.generated_tokens
