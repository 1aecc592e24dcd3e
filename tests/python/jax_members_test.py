"""Under JAX, the rules whose state differs from one leaf to the next."""

import numpy as np
import pytest
from helpers import refused
from jax_helpers import jax
from jax_rules import assert_close, assert_same, resume, stepper, train
from optax_peer import PEER

import kiln.jax
from kiln import optim

SHAPES = {"conv": (3, 6, 5), "dense": {"bias": (7,), "kernel": (12, 7)}}
RULES = {
    "adafactor": lambda library: library.adafactor(0.1, 4, momentum=0.5),
    "muon": lambda library: library.muon(0.1, ns_steps=2),
    "labels": lambda library: library.multi_transform(
        {"z": library.lamb(0.1), "a": library.chain(library.sgd(0.1), library.ema(0.5))},
        {"conv": "a", "dense": "z"},
    ),
}


def tree(seed):
    numbers = np.random.default_rng(seed)
    return jax.tree.map(
        lambda shape: numbers.normal(size=shape).astype(np.float32),
        SHAPES,
        is_leaf=lambda node: isinstance(node, tuple),
    )


@pytest.fixture(autouse=True)
def _exact_products():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_optax_and_goes_on_from_its_state(name):
    ours, theirs = kiln.jax.transform(RULES[name](optim)), RULES[name](PEER)
    gradients = [tree(seed) for seed in range(1, 5)]
    params, saved = train(theirs, tree(0), gradients[:3])
    assert_close(train(ours, tree(0), gradients[:3])[0], params)
    state = kiln.jax.restore(ours.init(params), saved)
    expected, _ = stepper(theirs)(params, saved, gradients[3])
    assert_close(ours.step(params, gradients[3], state)[0], expected)


def test_8_bit_state_follows_exact_state_and_resumes():
    serialization = pytest.importorskip("flax.serialization")
    coded, exact = (kiln.jax.transform(optim.adamw(1e-3), state_dtype=x) for x in ("int8", None))
    gradients = [tree(seed) for seed in range(1, 5)]
    params, state = train(coded, tree(0), gradients)
    assert_close(params, train(exact, tree(0), gradients)[0], 3e-4)
    assert (state["adamw_mu"]["conv"].dtype, state["adamw_nu"]["conv"].dtype) == ("int8", "uint8")
    loaded = serialization.from_bytes(coded.init(params), serialization.to_bytes(state))
    assert_same(*(resume(coded.step, params, x, gradients) for x in (state, loaded)))


def test_exact_state_loads_as_8_bit_state():
    coded = kiln.jax.transform(optim.adamw(1e-3), state_dtype="int8")
    gradients = [tree(seed) for seed in range(1, 5)]
    for exact in (PEER.adamw(1e-3), kiln.jax.transform(optim.adamw(1e-3))):
        params, saved = train(exact, tree(0), gradients[:3])
        state = kiln.jax.restore(coded.init(params), saved)
        assert state["adamw_mu"]["conv"].dtype == "int8"
        expected, _ = stepper(exact)(params, saved, gradients[3])
        assert_close(coded.step(params, gradients[3], state)[0], expected, 1e-4)


def test_a_label_without_a_rule_is_refused():
    tx = kiln.jax.transform(optim.multi_transform({"a": optim.sgd(1)}, lambda params: "b"))
    with refused("transform: each of 'param_labels' must be one of ['a']"):
        tx.init(tree(0))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_sums_of_a_sharded_tensor_cover_all_of_it(kind, state_dtype):
    tx = kiln.jax.transform(optim.lamb(0.1), state_dtype=state_dtype)
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    params, gradients = tree(0)["dense"], tree(1)["dense"]
    specs = {"bias": jax.P(), "kernel": jax.P("data")}
    with jax.default_device(jax.devices("cpu")[0]):
        expected, _ = resume(jax.jit(tx.step), params, tx.init(params), [gradients] * 2)
    with jax.set_mesh(mesh):
        params, gradients = jax.device_put((params, gradients), (specs, specs))
        actual, _ = resume(jax.jit(tx.step), params, tx.init(params), [gradients] * 2)
    assert_close(actual, expected)
    assert jax.typeof(actual["kernel"]) == jax.typeof(params["kernel"])
