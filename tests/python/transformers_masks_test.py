"""Under transformers, Kiln sees what "eager" sees, and drops no keyword."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from helpers import refused
from plain_attention import assert_accurate

import kiln.torch  # noqa: F401

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.masking_utils")

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
}
# In early versions, a mask is made from the positions of the queries.
IS_EARLY = "cache_position" in inspect.signature(transformers.masking_utils.sdpa_mask).parameters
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


@pytest.mark.parametrize("pads", [0, 2])
def test_a_packed_row_may_begin_in_the_middle_of_a_document(pads, device):
    model = built("llama", device, **SMALL)
    tokens = torch.randint(64, (1, pads + 7), device=device)
    positions = torch.tensor([[0] * pads + [5, 6, 7, 0, 1, 2, 3]], device=device)
    mask = torch.tensor([[0] * pads + [1] * 7], device=device) if pads else None
    actual = model(tokens, attention_mask=mask, position_ids=positions).logits[:, pads:]
    model.set_attn_implementation("eager")
    alone = torch.cat([model(part).logits for part in tokens[:, pads:].split([3, 4], 1)], 1)
    torch.testing.assert_close(actual, alone, **CLOSE)


def test_offsets_count_through_the_batch_and_wrong_ones_are_refused():
    model, tokens = built("llama", **SMALL), torch.randint(64, (2, 7))
    packed = model(tokens, **offsets(0, 3, 7, 14)).logits
    torch.testing.assert_close(packed[:1, 3:], model(tokens[:1, 3:]).logits, **CLOSE)
    torch.testing.assert_close(packed[1:], model(tokens[1:]).logits, **CLOSE)
    with refused("argument 'cu_seq_lens_k' must be a torch tensor"):
        model(tokens, cu_seq_lens_q=torch.tensor([0, 14]))
    with refused(
        "'cu_seq_lens_q' and '_k' must rise from 0 to the 7 tokens, but have 3 at index 2"
    ):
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


class Largest(torch.overrides.TorchFunctionMode):
    """Notes the most elements that any result has memory for."""

    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


def long_inputs(kind, length, device):
    index = torch.arange(length, device=device)
    ends = torch.tensor([0, 100, length], dtype=torch.int32, device=device)
    return {
        "plain": {},
        "padded": {"attention_mask": (index > 2)[None]},
        "positions": {"position_ids": index[None] % 100},
        "offsets": {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends},
        "seq_idx": {"seq_idx": index[None] // 100},
    }[kind]


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("kind", ["plain", "padded", "positions", "offsets", "seq_idx", "static"])
def test_no_tensor_of_queries_by_keys_is_made(kind, window, device):
    model, length = built("mistral", device, **SMALL, sliding_window=window), 512
    if kind == "static":
        given = {"past_key_values": transformers.StaticCache(model.config, max_cache_len=600)}
    else:
        given = long_inputs(kind, length, device)
    with Largest() as largest:
        model(torch.randint(64, (1, length), device=device), **given)
    assert 64 * length <= largest.elements < length * length


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_mask_passes_through_checkpointing_and_casts_unmade(is_reentrant):
    model, tokens = built("llama", **SMALL).train(), torch.randint(64, (1, 512))
    given = long_inputs("positions", 512, "cpu") | {"labels": tokens, "use_cache": False}
    weights = model.model.embed_tokens.weight
    expected = torch.autograd.grad(model(tokens, **given).loss, weights)[0]

    def cast(layer, args, kwargs):
        return args, kwargs | {"attention_mask": kwargs["attention_mask"].to(torch.bfloat16)}

    model.model.layers[0].register_forward_pre_hook(cast, with_kwargs=True)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with Largest() as largest:
        loss = model(tokens, **given).loss
    loss.backward()
    torch.testing.assert_close(weights.grad, expected)
    assert largest.elements < 512 * 512


def mask_of(name, length=9, **functions):
    config = transformers.LlamaConfig(**SMALL, attn_implementation=name)
    positions = {"cache_position": torch.arange(length)} if IS_EARLY else {}
    padding = torch.arange(length)[None] != torch.tensor([[1], [-1]])
    create = transformers.masking_utils.create_causal_mask
    cache = "cache" if "cache" in inspect.signature(create).parameters else "past_key_values"
    return create(
        config, torch.ones(2, length, 1), padding, **{cache: None}, **positions, **functions
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: mask + 1,
        lambda mask: mask[:, 0, 2],
        lambda mask: mask[..., 2:, :5].mT,
        lambda mask: mask.to(torch.bool),
        lambda mask: torch.cat([mask, mask], dim=3),
        lambda mask: torch.ones(1, 3, 9, 9).add_(other=mask[:1]),
        lambda mask: (mask.masked_fill_(mask == 0, 2), mask * 1)[1],
    ],
)
def test_code_that_reads_a_mask_finds_that_of_eager(read):
    assert torch.equal(read(mask_of("kiln")), read(mask_of("eager")))


def assert_attends_as(mask, expected):
    q, k, v = (torch.randn(2, 2, mask.shape[i], 32) for i in (2, 3, 3))
    o, _ = transformers.AttentionInterface()["kiln"](None, q, k, v, mask)
    assert_accurate(o.transpose(1, 2), q, k, v, mask=expected == 0)


def test_a_models_own_mask_function_is_traced_and_may_be_sliced():
    is_image = torch.arange(9) % 7 > 2
    own = {"or_mask_function": lambda b, h, i, j: is_image[i] & is_image[j]}
    mask, expected = mask_of("kiln", **own), mask_of("eager", **own)
    assert_attends_as(mask, expected)
    assert_attends_as(mask[:, :, -4:, 2:], expected[:, :, -4:, 2:])
    assert mask.made is None


def test_a_mask_function_that_cannot_be_traced_is_followed_with_a_warning():
    own = {"or_mask_function": lambda b, h, i, j: torch.special.i0(j - i) < 2}
    with pytest.warns(UserWarning, match="makes this mask a tensor.*special.i0"):
        assert_attends_as(mask_of("kiln", **own), mask_of("eager", **own))


def test_dropout_under_a_mask_function_repeats_with_its_seed(device):
    model = built("mistral", device, **SMALL, sliding_window=3, attention_dropout=0.5).train()
    tokens = torch.randint(64, (1, 7), device=device)
    logits = [(torch.manual_seed(seed), model(tokens).logits)[1] for seed in (1, 1, 2)]
    assert torch.equal(logits[0], logits[1])
    assert not torch.allclose(logits[0], logits[2])


@pytest.mark.parametrize("kind", ["padded", "positions", "offsets"])
def test_a_model_compiles_whole_and_exports(kind):
    model, tokens = built("mistral", **SMALL, sliding_window=50), torch.randint(64, (1, 120))
    given = long_inputs(kind, 120, "cpu") | {"use_cache": False}
    expected = model(tokens, **given).logits
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(tokens, **given).logits, expected)
    if kind == "padded" and not IS_EARLY:
        exported = torch.export.export(model, (tokens,), given).module()
        torch.testing.assert_close(exported(tokens, **given).logits, expected, **CLOSE)


def test_generation_compiles_with_a_static_cache(device):
    model, tokens = built("llama", device, **SMALL), torch.randint(3, 64, (2, 6), device=device)
    given = {"attention_mask": tokens > 9, "max_new_tokens": 6, "min_new_tokens": 6}
    on_cpu = {"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **on_cpu)
    config._compile_all_devices = True
    torch.compiler.reset()
    actual = model.generate(tokens, **given, cache_implementation="static", compile_config=config)
    model.set_attn_implementation("eager")
    assert torch.equal(actual, model.generate(tokens, **given))


def test_an_unknown_keyword_is_refused_and_those_passed_along_are_not():
    model, tokens = built("llama", **SMALL), torch.randint(64, (1, 7))
    harmless = {"token_type_ids": tokens, "num_items_in_batch": 6, "unheard_of": None}
    assert torch.equal(model(tokens, **harmless).logits, model(tokens).logits)
    for name in ("alibi_slopes", "unheard_of"):
        with refused(f"does not know the argument '{name}', which could change the result"):
            model(tokens, **{name: torch.ones(2)})
    with refused("does not support head masks (argument 'head_mask')"):
        model(tokens, head_mask=torch.ones(2))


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


@pytest.mark.skipif(not hasattr(transformers, "Gemma4TextConfig"), reason="it needs Gemma 4")
def test_gemma_4_may_drop_queries_before_its_shared_layers(device):
    model = built(
        "gemma4_text",
        device,
        **SMALL | {"num_hidden_layers": 4},
        head_dim=32,
        global_head_dim=512,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        vocab_size_per_layer_input=64,
        hidden_size_per_layer_input=8,
    )
    tokens = torch.randint(64, (1, 12), device=device)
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
