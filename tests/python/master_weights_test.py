"""16-bit weights that are the roundings of float32 ones."""

import copy
import math

import pytest
import torch
from helpers import refused
from training import assert_same, contents, parameters_of, resumed, started, train, weights

import kiln
from kiln import optim
from kiln.torch import AdamW, AdamW8bit, AdamWScheduleFree, Lion, Lion8bit, Optimizer

AVERAGE = optim.schedule_free(optim.adamw(1e-4, b1=0, weight_decay=0.5), 1e-4)
NESTING = optim.MultiSteps(optim.chain(optim.clip_by_global_norm(1), AVERAGE), 2)
EXACT = {"state_dtype": torch.float32}
CODED = {"lr": 1e-4, "weight_decay": 0.5, "min_8bit_size": 256}
KINDS = {
    "AdamW": (AdamW, EXACT | {"lr": 1e-4}),
    "Lion": (Lion, EXACT | {"weight_decay": 0.5}),
    "AdamWScheduleFree": (AdamWScheduleFree, EXACT | {"lr": 1e-4}),
    "Lion8bit": (Lion8bit, CODED),
    "AdamW8bit": (AdamW8bit, CODED),
    "sgd": (Optimizer, {"rule": optim.sgd(1e-4)}),
    "nesting": (Optimizer, EXACT | {"rule": NESTING}),
}


def beside_float32(params, kind, options, steps=6):
    ours = started(kind(params, master_weights=True, **options))
    exact = started(
        kind([torch.nn.Parameter(p.detach().float().clone()) for p in params], **options)
    )
    for step in range(steps):
        train(ours, [step])
        for p, wide in zip(params, parameters_of(exact), strict=True):
            wide.grad = p.grad.float()
        exact.step()
    return ours, exact


def assert_nearest(params, masters):
    for p, master in zip(params, masters, strict=True):
        assert_same((p.float() - master).abs(), (master.to(p.dtype).float() - master).abs())


@pytest.mark.parametrize("name", KINDS)
def test_the_masters_have_the_bits_of_a_float32_run_and_resume(name, device):
    kind, options = KINDS[name]
    params = weights(device, torch.bfloat16)
    ours, exact = beside_float32(params, kind, options)
    assert_same(ours.master_weights(), parameters_of(exact))
    assert_nearest(params, ours.master_weights())
    assert ours.state[params[0]]["master"].element_size() == 2
    others = resumed(ours, kind, **options), copy.deepcopy(ours)
    expected = contents(train(ours, range(6, 9)))
    for other in others:
        assert_same(contents(train(other, range(6, 9))), expected)


@pytest.mark.parametrize("name", ["AdamW", "sgd"])
def test_one_list_mixes_dtypes_and_only_narrow_weights_have_masters(name, device):
    dtypes = torch.float16, torch.float32, torch.bfloat16
    # Many of these are subnormal in float16.
    params = [torch.nn.Parameter((weights(device)[0] * 1e-4).to(dtype)) for dtype in dtypes]
    ours, exact = beside_float32(params, *KINDS[name])
    assert_same(ours.master_weights(), parameters_of(exact))
    assert_nearest(params, ours.master_weights())
    assert ["master" in ours.state[p] for p in params] == [True, False, True]


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "nesting"])
def test_evaluating_an_average_keeps_the_masters(name, device):
    kind, options = KINDS[name]
    ours, exact = beside_float32(weights(device, torch.bfloat16), kind, options)
    if kind is Optimizer:
        averages = [optim.schedule_free_eval_params(x, parameters_of(x)) for x in (ours, exact)]
        assert_nearest(*averages)
    for mode in ("eval", "train"):
        getattr(ours, mode)(), getattr(exact, mode)()
        assert_same(ours.master_weights(), parameters_of(exact))


def test_the_other_sequence_of_an_average_is_as_wide_as_the_masters():
    for kind, options, z in (
        (AdamWScheduleFree, {}, "z"),
        (Optimizer, {"rule": AVERAGE}, "schedule_free_z"),
    ):
        optimizer = started(kind(weights(dtype=torch.bfloat16), master_weights=True, **options))
        assert contents(train(optimizer, [0]))[0][z].dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "value", [0.0, -0.0, 1.0, -3.140625, 2.0**-20, math.inf, -math.inf, math.nan]
)
def test_a_weight_that_is_overwritten_takes_effect(value, dtype, device):
    p = weights(device, dtype)[0]
    optimizer = train(Optimizer([p], optim.sgd(1e-4), master_weights=True), range(3))
    p.detach().fill_(value)
    p.grad.zero_()
    optimizer.step()
    torch.testing.assert_close(p, torch.full_like(p, value), rtol=0, atol=0, equal_nan=True)


def test_every_float32_splits_into_its_nearest_weight_and_back(device):
    highs = torch.tensor([0, 1, 0x3F7F, 0x3F80, 0x7F7F, 0x7F80, 0x7FFF])
    lows = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (highs[:, None] << 16 | lows).flatten().int().view(torch.float32)
    values = torch.cat([values, -values]).to(device)
    p = torch.zeros_like(values, dtype=torch.bfloat16)
    optimizer = Optimizer([p], optim.sgd(1), master_weights=True)
    kept = optimizer.state[p]["master"] = torch.zeros_like(p, dtype=torch.int16)
    kiln.kernel("sgd")(p, -values, 1, master=kept)
    torch.testing.assert_close(optimizer.master_weights(), [values], rtol=0, atol=0, equal_nan=True)
    assert_same(p.isnan(), values.isnan())
    assert_nearest([p[values.isfinite()]], [values[values.isfinite()]])
    with refused("argument 'master' must be i16 beside bf16 weights"):
        kiln.kernel("sgd")(p, values, 1, master=torch.zeros_like(values))


@pytest.mark.parametrize("name", ["AdamW", "sgd"])
def test_a_group_asks_for_masters_of_its_own(name):
    kind, options = KINDS[name]
    first, second, _ = weights(dtype=torch.bfloat16)
    groups = [{"params": [first], "master_weights": True}, {"params": [second]}]
    states = contents(train(kind(groups, **options), range(2)))
    assert ["master" in state for state in states] == [True, False]


def test_checkpoints_cross_to_torch_and_back():
    ours = train(AdamW(weights(dtype=torch.bfloat16), master_weights=True), range(2))
    theirs = train(resumed(ours, torch.optim.AdamW), [2])
    back = resumed(theirs, AdamW)
    assert_same(back.master_weights(), [p.float() for p in parameters_of(theirs)])
    plain = train(torch.optim.AdamW(weights(dtype=torch.bfloat16)), [0])
    for optimizer in back, resumed(plain, AdamW, master_weights=True):
        assert contents(train(optimizer, [3]))[0]["master"].any()


@pytest.mark.parametrize("name", ["AdamW", "sgd"])
def test_a_step_that_a_scaler_skips_leaves_the_masters(name, device):
    kind, options = KINDS[name]
    params = weights(device, torch.float16)
    optimizer = train(kind(params, master_weights=True, fused=True, **options), [0])
    before, scaler = optimizer.master_weights(), torch.amp.GradScaler(device, init_scale=4)
    for factor in (math.inf, 1):
        optimizer.zero_grad()
        scaler.scale(sum(p.float().sum() for p in params) * factor).backward()
        scaler.step(optimizer), scaler.update()
        assert torch.equal(optimizer.master_weights()[0], before[0]) == (factor != 1)


def test_bfloat16_follows_float32_at_a_fine_tuning_rate(device):
    layers = torch.nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True, norm_first=True)
    start = torch.nn.ModuleList([torch.nn.Embedding(16, 32), layers, torch.nn.Linear(32, 16)])
    tokens = torch.randint(16, (2, 9), device=device)
    hidden = torch.ones(8, 8, dtype=torch.bool, device=device).triu(1)

    def gain(dtype, **options):
        embed, layer, head = model = copy.deepcopy(start).bfloat16().to(device, dtype)
        optimizer, losses = AdamW(model.parameters(), 2e-5, **options), []
        for _ in range(150):
            optimizer.zero_grad()
            logits = head(layer(embed(tokens[:, :-1]), hidden)).float()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[0] - losses[-1]

    exact = gain(torch.float32)
    assert gain(torch.bfloat16, master_weights=True) == pytest.approx(exact, rel=0.03)
    assert gain(torch.bfloat16) < exact / 4
