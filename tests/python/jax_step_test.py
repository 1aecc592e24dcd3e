"""The step that updates JAX's parameters in place, and how it rounds them."""

import re

import numpy as np
import pytest
import torch
from helpers import refused
from jax_helpers import jax, jnp, on_device
from jax_rules import (
    PEER,
    SEEDS,
    Nesting,
    arrays,
    assert_close,
    assert_same,
    optax,
    resume,
    train,
    whole_chain,
)

import kiln.torch
from kiln import optim
from kiln.jax import restore, transform

pytestmark = pytest.mark.usefixtures(on_device.__name__)
BF16 = jnp.bfloat16


def stepped(tx, params, gradients):
    params = jax.tree.map(jnp.array, params)
    return resume(jax.jit(tx.step, donate_argnums=(0, 2)), params, tx.init(params), gradients)


def from_torch(rule, params, gradients, **options):
    def tensor(array):
        return torch.tensor(np.float32(array)).to(getattr(torch, array.dtype.name))

    weights = list(map(tensor, params))
    optimizer = kiln.torch.Optimizer(weights, rule, **options)
    for gradient in gradients:
        for weight, one in zip(weights, gradient, strict=True):
            weight.grad = tensor(one)
        optimizer.step()
    return [x.float().numpy().astype(p.dtype) for x, p in zip(weights, params, strict=True)]


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_a_random_nesting_follows_optax_in_place(seed):
    gradients = [arrays(100 + step) for step in range(12)]
    ours, theirs = (Nesting(library, 50 + seed).rule(depth=3) for library in (optim, PEER))
    expected, _ = train(theirs, arrays(0), gradients)
    assert np.abs(expected[0] - arrays(0)[0]).max() > 1e-3
    assert_close(stepped(transform(ours), arrays(0), gradients)[0], expected)


def test_a_training_step_writes_donated_arrays_where_they_lie_and_copies_none():
    tx = transform(whole_chain(optim))

    def loss(params, x):
        return jnp.square(jnp.tanh(x @ params["in"]) @ params["out"]).mean()

    def step(params, x, state):
        return tx.step(params, jax.grad(loss)(params, x), state)

    def addresses(tree):
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree) if x.ndim > 0]

    weight, x = arrays(0)[0], jnp.ones((5, 34))
    params = {"in": jnp.array(weight) / 8, "out": jnp.array(weight.T[:, :20]) / 8}
    state = jax.block_until_ready(tx.init(params))
    compiled = jax.jit(step, donate_argnums=(0, 2)).lower(params, x, state).compile()
    assert not re.findall(r"f32\[(?:34,66|66,20)\]\S* copy\(", compiled.as_text())
    before, start = addresses((params, state)), float(loss(params, x))
    params, state = resume(compiled, params, state, [x] * 4)
    assert addresses((params, state)) == before
    assert loss(params, x) != start


def test_arrays_that_are_not_donated_keep_their_values_and_may_be_shared():
    tx, shared = transform(optim.adam(0.25)), jnp.ones(3)

    def first(weight):
        return tx.step([weight, weight], [weight, weight], tx.init([weight, weight]))[0]

    for step in (first, jax.jit(first)):
        assert_close(step(shared), [np.full(3, 0.75)] * 2, 1e-6)
        assert shared.tolist() == [1, 1, 1]
    assert_close(jax.jit(first, donate_argnums=0)(shared), [np.full(3, 0.75)] * 2, 1e-6)


def test_leaves_keep_their_dtypes_and_those_without_a_gradient_their_values():
    params = {"w": jnp.ones(2, BF16), "frozen": jnp.ones(2), "n": jnp.arange(2), "f": abs, "x": 2.0}
    grads = {"w": jnp.ones(2), "frozen": None, "n": jnp.int32([2, 4]), "f": None, "x": 1.0}
    tx = transform(optim.sgd(0.5, 0.5))
    after, _ = tx.step(params, grads, tx.init(params))
    assert after.pop("f") is abs
    assert after.pop("frozen") is params["frozen"]
    expected = {"w": jnp.full(2, 0.5, BF16), "n": jnp.int32([-1, -1]), "x": jnp.float32(1.5)}
    assert_same(after, expected)
    assert tx.step(params, dict.fromkeys(params), tx.init(params))[0]["w"] is params["w"]


def test_a_step_runs_in_a_scan_and_the_transformation_is_a_pytree():
    tx = jax.tree.map(lambda function: function, transform(optim.adam(0.25)))
    start = jnp.ones(3), tx.init(jnp.ones(3))
    ends, _ = jax.lax.scan(lambda x, g: (tx.step(x[0], g, x[1]), None), start, jnp.ones((4, 3)))
    assert_close(ends[0], np.zeros(3), 1e-6)


NOISY = optim.adamw(2e-4, weight_decay=0)


def test_stochastic_rounding_keeps_the_steps_that_the_nearest_value_loses():
    params = [jnp.ones(4096, BF16)]
    gradients = [params] * 200
    assert_same(stepped(transform(NOISY), params, gradients)[0], params)
    runs = [
        stepped(transform(NOISY, stochastic_rounding=True, seed=seed), params, gradients)[0][0]
        for seed in (0, 2**64 - 1)
    ]
    for weights in runs:
        assert np.float32(weights).mean() == pytest.approx(1 - 200 * 2e-4, abs=1e-3)
    assert (runs[0] != runs[1]).any()


def test_stochastic_rounding_gives_the_bits_of_torch_in_place_and_through_updates():
    params, gradients = arrays(0, BF16), [arrays(step, BF16) for step in range(1, 7)]
    options = {"stochastic_rounding": True, "seed": 7}
    expected = from_torch(NOISY, params, gradients, **options)
    assert (expected[0] != params[0]).mean() > 0.05
    for run in (stepped, train):
        assert_same(run(transform(NOISY, **options), params, gradients)[0], expected)


MASTERS = {"master_weights": True, "state_dtype": "float32"}


def mixed(seed):
    return [x.astype(dtype) for x, dtype in zip(arrays(seed), (BF16, "f2", "f4"), strict=True)]


def wide(tree):
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), tree)


def test_masters_have_the_bits_of_a_float32_run():
    # With no norm, since the order of a sum may depend on the dtypes.
    rule = optim.MultiSteps(optim.schedule_free(optim.adamw(0.01, b1=0), 0.01), 2)
    tx = transform(rule, **MASTERS)
    params, gradients = mixed(0), [mixed(step) for step in range(1, 9)]
    exact, exact_state = stepped(transform(rule), wide(params), wide(gradients))
    weights, state = stepped(tx, params, gradients)
    assert [x if x is None else x.dtype for x in state["master"]] == ["int16", "float32", None]
    assert_same(tx.master_weights(weights, (state,)), exact)
    assert_same(weights, [x.astype(p.dtype) for x, p in zip(exact, params, strict=True)])
    average = optim.schedule_free_eval_params(exact_state, exact)
    assert_same(
        optim.schedule_free_eval_params(state, weights),
        [x.astype(p.dtype) for x, p in zip(average, params, strict=True)],
    )


def test_bf16_weights_with_masters_follow_optax_in_float32_at_a_fine_tuning_rate():
    params, gradients = arrays(0, BF16), [arrays(1, BF16)] * 300
    expected, _ = train(optax.adamw(2e-5), wide(params), wide(gradients))
    move = np.abs(expected[0] - wide(params[0])).mean()
    plain, _ = stepped(transform(optim.adamw(2e-5)), params, gradients)
    assert np.abs(wide(plain[0]) - expected[0]).mean() > 0.9 * move
    tx = transform(optim.adamw(2e-5), master_weights=True)
    run = stepped(tx, params, gradients)
    assert np.abs(tx.master_weights(*run)[0] - expected[0]).mean() < 0.02 * move
    assert_same(train(tx, params, gradients), run)


def test_an_overwritten_weight_takes_effect_and_a_state_without_masters_goes_on():
    tx, gradient = transform(optim.sgd(2**-12), master_weights=True), [jnp.ones(2, BF16)]
    params, state = tx.step(gradient, gradient, optax.sgd(1).init(gradient))
    assert tx.master_weights(params, state)[0].tolist() == [1 - 2**-12] * 2
    params, state = tx.step([params[0].at[0].set(0)], gradient, state)
    assert tx.master_weights(params, state)[0].tolist() == [-(2**-12), 1 - 2**-11]

    saved = transform(optim.sgd(1)).init(gradient)
    for state in (saved, restore(jax.eval_shape(tx.init, gradient), saved)):
        assert tx.master_weights(*tx.step(gradient, gradient, state))[0][0] == 1 - 2**-12
    with refused("'master[0]' is int16[2], but its parameter needs None"):
        tx.step(wide(params), gradient, state)
    with refused("must hold the state of one transform with master_weights=True"):
        tx.master_weights(params, saved)


def test_a_run_with_masters_and_noise_resumes_to_the_same_bits():
    serialization = pytest.importorskip("flax.serialization")
    tx = transform(optim.adamw(1e-3), master_weights=True, stochastic_rounding=True)
    step, gradients = jax.jit(tx.step), [mixed(step) for step in range(1, 7)]
    middle = resume(step, mixed(0), tx.init(mixed(0)), gradients[:3])
    loaded = serialization.from_bytes((mixed(0), tx.init(mixed(0))), serialization.to_bytes(middle))
    assert_same(resume(step, *loaded, gradients[3:]), resume(step, *middle, gradients[3:]))


def test_the_optimizer_of_nnx_moves_bf16_weights_by_their_masters():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Dict(low=nnx.Param(jnp.ones(2, BF16)), full=nnx.Param(jnp.ones(2)))
    tx = transform(optim.sgd(2**-10), master_weights=True)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))

    for _ in range(8):
        step(model, optimizer)
    assert model.low.dtype == BF16
    assert model.low.tolist() == model.full.tolist() == [1 - 2**-7] * 2


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_parameters_are_stepped_where_they_lie(axis_type, device):
    if len(jax.devices(device)) < 2 or jax.default_backend() != jax.devices(device)[0].platform:
        pytest.skip("it needs two of JAX's default devices")
    mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, axis_type),))
    shardings = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in ((None, "x"), (), ())]
    gradients = [mixed(step) for step in range(1, 7)]
    expected, _ = train(whole_chain(PEER), wide(mixed(0)), wide(gradients))

    params, *gradients = (jax.device_put(tree, shardings) for tree in [mixed(0), *gradients])
    tx = transform(whole_chain(optim), **MASTERS)
    params, state = stepped(tx, params, gradients)
    masters = tx.master_weights(params, state)
    assert_close(masters, expected)
    for array in (params[0], masters[0], optim.schedule_free_eval_params(state, params)[0]):
        assert array.addressable_shards[0].data.shape == (34, 33)
    step = jax.jit(tx.step, donate_argnums=(0, 2))
    program = step.lower(params, gradients[0], state).compile().as_text()
    assert not re.findall(r"all-gather|\[34,33\]\S* copy\(", program)


def test_a_step_that_does_not_fit_is_refused_by_name():
    tx, params = transform(optim.lion(1)), {"w": jnp.ones(3)}
    state = tx.init(params)
    with refused("'params['w']' has shape (2,), but must have (3,)"):
        tx.step({"w": jnp.ones(2)}, params, state)
    with refused("this rule's state is a dict of"):
        tx.step(params, state, params)
    with refused("this would add the gradients to the parameters"):
        transform(optim.clip_by_global_norm(1)).step(params, params, None)
    for seed in (-1, 2**64, 0.5):
        with refused("argument 'seed' must be an integer in [0, 2^64)"):
            transform(optim.lion(1), seed=seed)
