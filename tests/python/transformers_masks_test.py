"""Under transformers, Kiln sees what "eager" sees, and drops no keyword."""

from types import SimpleNamespace

import pytest
import torch
from helpers import refused
from plain_attention import assert_accurate

import kiln.torch  # noqa: F401

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def built(name, device="cpu", auto="AutoModelForCausalLM", **settings):
    config = transformers.AutoConfig.for_model(name, **settings)
    model = getattr(transformers, auto).from_config(config, attn_implementation="kiln")
    return model.to(device).eval()


def assert_like_eager(model, use):
    actual = use(model)
    model.set_attn_implementation("eager")
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    torch.testing.assert_close(actual, use(model), **CLOSE)


def offsets(*ends):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(ends))


POSITIONS = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]])}
PACKINGS = {
    "offsets": offsets(0, 3, 7),
    "offsets and wrong hints": offsets(0, 3, 7) | {"max_length_q": 1, "max_length_k": 1},
    "positions": POSITIONS,
    "positions with no cache": POSITIONS | {"use_cache": False},
    "positions and a mask": POSITIONS | {"attention_mask": torch.ones(1, 7)},
    "both": POSITIONS | offsets(0, 3, 7),
    "seq_idx": {"seq_idx": torch.tensor([[0, 0, 0, 1, 1, 1, 1]])},
}


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("packing", PACKINGS)
def test_packed_documents_do_not_see_each_other(packing, window, device):
    model = built("mistral", device, **SMALL, sliding_window=window)
    tokens = torch.randint(64, (1, 7), device=device)
    given = {k: x.to(device) if torch.is_tensor(x) else x for k, x in PACKINGS[packing].items()}
    actual = model(tokens, **given).logits
    model.set_attn_implementation("eager")
    alone = torch.cat([model(part).logits for part in tokens.split([3, 4], 1)], 1)
    weights = model.model.embed_tokens.weight
    results = [(x, torch.autograd.grad(x.square().mean(), weights)) for x in (actual, alone)]
    torch.testing.assert_close(*results, **CLOSE)


def test_offsets_count_through_the_batch_and_wrong_ones_are_refused():
    model, tokens = built("llama", **SMALL), torch.randint(64, (2, 7))
    packed = model(tokens, **offsets(0, 3, 7, 14)).logits
    torch.testing.assert_close(packed[:1, 3:], model(tokens[:1, 3:]).logits, **CLOSE)
    torch.testing.assert_close(packed[1:], model(tokens[1:]).logits, **CLOSE)
    with refused("argument 'cu_seq_lens_k' must be a torch tensor"):
        model(tokens, cu_seq_lens_q=torch.tensor([0, 14]))
    with refused("argument 'cu_seq_lens_q' must rise from 0 to the 7 tokens, but is [0, 5, 3, 7]"):
        model(tokens[:1], **POSITIONS, **offsets(0, 5, 3, 7))
    with refused("'position_ids' start again, as for packed documents"):
        cache = transformers.StaticCache(model.config, max_cache_len=12)
        model(tokens[:1], past_key_values=cache, **POSITIONS)


@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_with_padding_and_holes_is_not_taken_for_packing(cache):
    tokens = torch.randint(3, 64, (2, 6))
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    for mask in (torch.tensor([[0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1]]), torch.ones_like(tokens)):
        given = options | {"attention_mask": mask, "cache_implementation": cache}
        assert_like_eager(
            built("llama", **SMALL),
            lambda model, given=given: model.generate(tokens, **given).logits,
        )


def test_a_plain_causal_model_needs_no_mask_and_traces():
    model, tokens, masks = built("llama", **SMALL), torch.randint(64, (1, 7)), []
    hook = model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(tokens)
    hook.remove()
    assert masks == [None]
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(*(f(tokens, **POSITIONS).logits for f in (compiled, model)))


def test_an_unknown_keyword_is_refused_and_those_passed_along_are_not():
    model, tokens = built("llama", **SMALL), torch.randint(64, (1, 7))
    harmless = {"token_type_ids": tokens, "num_items_in_batch": 6, "unheard_of": None}
    assert torch.equal(model(tokens, **harmless).logits, model(tokens).logits)
    for name in ("alibi_slopes", "unheard_of"):
        with refused(f"does not know the argument '{name}', which could change the result"):
            model(tokens, **{name: torch.ones(2)})
    with refused("does not support attention sinks (argument 'sinks')"):
        model(tokens, sinks=torch.ones(2))


def test_a_window_with_no_mask_is_followed(device):
    q, k, v = torch.randn(3, 1, 2, 9, 32, device=device)
    attend = transformers.AttentionInterface()["kiln"]
    o, _ = attend(SimpleNamespace(is_causal=True), q, k, v, None, sliding_window=3)
    assert_accurate(o.transpose(1, 2), q, k, v, causal="top_left", window=(2, None))


def test_the_weights_are_given_when_asked_for(device):
    tokens = torch.randint(64, (2, 70), device=device)
    model = built("llama", device, **SMALL)
    assert_like_eager(model, lambda model: model(tokens, output_attentions=True).attentions)


def test_a_decoder_whose_layers_do_not_say_that_they_are_causal_is_still_causal():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 1}
    model = built("umt5", auto="AutoModelForSeq2SeqLM", num_heads=2, **sizes)
    tokens = torch.randint(64, (1, 7))
    assert_like_eager(model, lambda model: model(tokens, decoder_input_ids=tokens).logits)


def test_gemma_4_may_drop_queries_before_its_shared_layers():
    model = built(
        "gemma4_text",
        **SMALL | {"num_hidden_layers": 4},
        head_dim=32,
        global_head_dim=32,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        vocab_size_per_layer_input=64,
        hidden_size_per_layer_input=8,
    )
    tokens = torch.randint(64, (1, 12))
    assert_like_eager(model, lambda model: model(tokens, logits_to_keep=4).logits)


def test_a_model_that_tests_for_the_name_sdpa_gets_the_masks_of_eager():
    class Config(transformers.LlamaConfig):
        pass

    class Penalized(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            for layer in self.layers:
                layer.register_forward_pre_hook(self.penalize, with_kwargs=True)

        def penalize(self, layer, args, kwargs):
            assert self.config._attn_implementation != "sdpa"
            return args, kwargs | {"attention_mask": kwargs["attention_mask"] - torch.arange(7)}

    tokens = torch.randint(64, (1, 7))
    model = Penalized(Config(**SMALL, attn_implementation="kiln"))
    assert_like_eager(model, lambda model: model(tokens).last_hidden_state)


def test_a_model_that_looks_its_layers_up_by_the_name_is_refused():
    with torch.device("meta"), refused("SamModel, which has attention code of its own"):
        built("sam", "meta", auto="AutoModel")
