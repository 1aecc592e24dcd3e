"""kiln.optim's rules beside the real optax, through kiln.jax and kiln.torch."""

import functools
import re

import numpy as np
import pytest
import torch
from helpers import refused
from jax_helpers import jax, jnp
from jax_rules import PEER, SEEDS, Nesting, arrays, assert_close, optax, stepper, train

import kiln.torch
from kiln import optim
from kiln.jax import transform

AxisType, NamedSharding = jax.sharding.AxisType, jax.sharding.NamedSharding
PartitionSpec = jax.sharding.PartitionSpec


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_nesting_follows_optax(seed):
    gradients = [arrays(100 + step) for step in range(12)]
    ours, theirs = (Nesting(library, seed).rule(depth=3) for library in (optim, PEER))
    if seed % 2:
        ours, theirs = optim.apply_if_finite(ours, 2), optax.apply_if_finite(theirs, 2)
        gradients[3][1][2], gradients[4][0][5, 5] = np.nan, np.inf
    expected, _ = train(theirs, arrays(0), gradients)
    assert np.abs(expected[0] - arrays(0)[0]).max() > 1e-3
    actual, _ = train(transform(ours), arrays(0), gradients)
    assert_close(actual, expected)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    params = [torch.tensor(p, device=device, requires_grad=True) for p in arrays(0)]
    optimizer = kiln.torch.Optimizer(params, ours)
    for gradient in gradients:
        for p, g in zip(params, gradient, strict=True):
            p.grad = torch.tensor(g, device=device)
        optimizer.step()
    assert_close([p.detach().cpu().numpy() for p in params], expected)


def test_a_check_gives_up_as_optax_does():
    gradients = [[np.float32([1, np.nan])]] * 3
    for calls, expected in ((2, [0, 0]), (3, [-1, np.nan])):
        for tx in (
            transform(optim.apply_if_finite(optim.sgd(1), 2)),
            optax.apply_if_finite(optax.sgd(1), 2),
        ):
            (p,), _ = train(tx, [jnp.zeros(2)], gradients[:calls])
            np.testing.assert_array_equal(p, expected)


def averaged(rate, state_dtype=None):
    return optim.schedule_free(optim.adamw(rate, b1=0), rate, state_dtype=state_dtype)


@pytest.mark.parametrize("state_dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("wrappers", ["accumulate", "both", "both from optax"])
def test_accumulated_schedule_free_trains_bf16_and_keeps_its_dtypes(wrappers, state_dtype):
    rule = averaged(optax.warmup_constant_schedule(0, 0.1, 3), state_dtype)
    tx = {
        "accumulate": transform(optim.MultiSteps(rule, 2)),
        "both": transform(optim.apply_if_finite(optim.MultiSteps(rule, 2), 3)),
        "both from optax": optax.apply_if_finite(optax.MultiSteps(transform(rule), 2), 3),
    }[wrappers]
    params = [jnp.asarray(p) / 4 for p in arrays(0, jnp.bfloat16)]
    state, step = tx.init(params), stepper(tx)
    dtypes = jax.tree.map(lambda x: x.dtype, (params, state))
    for call in range(200):
        is_bad = call == 51 and wrappers != "accumulate"
        params, state = step(params, state, [p * np.nan for p in params] if is_bad else params)
        assert jax.tree.map(lambda x: x.dtype, (params, state)) == dtypes
    for average in optim.schedule_free_eval_params(state, params):
        assert average.dtype == jnp.bfloat16
        assert jnp.abs(average).max() < 0.05


def test_two_accumulated_f32_gradients_are_one_step_on_their_mean():
    params = [jnp.array([1, -2, 3, 0.5], jnp.bfloat16)]
    first, second, mean = ([np.float32(g)] for g in ([1, 2, -3, 4], [3, -4, 1, 4], [2, -1, -1, 4]))
    actual, state = train(transform(optim.MultiSteps(averaged(0.25), 2)), params, [first, second])
    expected, _ = train(transform(averaged(0.25)), params, [mean])
    assert_close(actual, expected, 0)
    assert_close(actual, np.float32([0.75, -1.75, 3.25, 0.25]), 0)
    assert state["schedule_free_z"][0].dtype == jnp.bfloat16


def test_the_sum_of_weights_keeps_growing_where_that_of_optax_stalls():
    params = [jnp.ones(4, jnp.bfloat16)]
    _, ours = train(transform(optim.schedule_free(optim.sgd(1e-3), 1e-3)), params, [params] * 1000)
    _, theirs = train(PEER.schedule_free(optax.sgd(1e-3), 1e-3), params, [params] * 1000)
    assert ours["schedule_free_weight_sum"] == pytest.approx(1e-3, rel=1e-4)
    assert theirs.weight_sum < 0.6e-3


def test_the_parameters_for_evaluation_are_those_of_optax():
    gradients = [arrays(step) for step in range(1, 6)]
    params, state = train(transform(averaged(0.1)), arrays(0), gradients)
    peer_params, peer = train(PEER.schedule_free(optax.adamw(0.1, b1=0), 0.1), arrays(0), gradients)
    expected = optax.contrib.schedule_free_eval_params(peer, peer_params)
    assert_close(optim.schedule_free_eval_params(state, params), expected)


@pytest.mark.parametrize("where", ["inside", "as a function"])
def test_a_skipped_nan_does_not_stay_in_the_accumulator(where):
    rule = {
        "inside": optim.MultiSteps(optim.apply_if_finite(optim.sgd(1), 5), 2),
        "as a function": optim.MultiSteps(optim.sgd(1), 2, True, optax.skip_not_finite),
    }[where]
    gradients = [[np.float32([g])] for g in (np.nan, np.nan, 2, 4)]
    assert_close(train(transform(rule), [jnp.zeros(1)], gradients)[0], [[-3]], 0)


def test_a_train_state_resumes_from_its_bytes():
    serialization = pytest.importorskip("flax.serialization")
    from flax.training.train_state import TrainState

    rule = optim.MultiSteps(optim.adamw(0.1, mask={"dense": True, "scale": False}), 2)
    weight, bias, scale = arrays(0, jnp.bfloat16)
    params = {"dense": {"kernel": weight, "bias": bias}, "scale": scale}
    start = TrainState.create(apply_fn=None, params=params, tx=transform(rule))
    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    middle = step(step(step(start)))
    resumed = serialization.from_bytes(start, serialization.to_bytes(middle))
    assert_close(step(resumed), step(middle), 0)

    saved = serialization.to_state_dict(middle)
    assert saved["opt_state"].pop("kiln_version_1") == {}
    with pytest.raises(ValueError, match="kiln_version_1"):
        serialization.from_state_dict(start, saved)


def test_state_of_version_1_is_read():
    state = {
        "kiln_version_1": (),
        "multi_steps_mini_step": np.int32(1),
        "multi_steps_gradient_step": np.int32(7),
        "multi_steps_acc_grads": np.float32([2]),
        "sgd_trace": np.float32([8]),
    }
    updates, _ = transform(optim.MultiSteps(optim.sgd(1, 0.5), 2)).update(np.float32([4]), state)
    assert updates == -7


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_are_updated_where_they_lie(axis_type):
    if jax.device_count() < 2:
        pytest.skip("it needs two devices")
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    specs = [PartitionSpec(None, "x"), PartitionSpec(), PartitionSpec()]
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    rule = optim.chain(optim.clip_by_global_norm(1), optim.schedule_free(optim.sgd(1, 0.5), 1))
    tx = transform(optim.apply_if_finite(rule, 3))
    gradients = [arrays(step) for step in range(1, 5)]
    gradients[1][0][0, -1] = np.inf
    expected, whole = train(tx, arrays(0), gradients)

    params, *gradients = (jax.device_put(tree, shardings) for tree in [arrays(0), *gradients])
    actual, state = train(tx, params, gradients)
    assert_close((actual, state), (expected, whole), 1e-6)
    average = optim.schedule_free_eval_params(state, actual)
    for array in (actual[0], state["sgd_trace"][0], average[0]):
        assert array.addressable_shards[0].data.shape == (34, 33)
    program = stepper(tx).lower(actual, state, gradients[0]).compile().as_text()
    assert set(re.findall(r" (all-[a-z-]+?|collective-[a-z]+)(?:-start)?\(", program)) == {
        "all-reduce"
    }


def test_it_works_under_vmap_and_on_host_arrays_inside_a_mesh():
    def first_update(library, wrap, gradients):
        tx = wrap(library.chain(library.clip_by_global_norm(1), library.sgd(1, 0.5)))
        return tx.update(gradients, tx.init(gradients))[0]

    ours = jax.jit(functools.partial(first_update, optim, transform))
    theirs = functools.partial(first_update, optax, lambda tx: tx)
    batch = arrays(0)[0][:3]
    assert_close(jax.vmap(ours)(batch), jax.vmap(theirs)(batch))
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("x",))):
        assert_close(ours(batch), theirs(batch))


def test_a_mask_may_hold_arrays():
    tx = transform(optim.lion(1, weight_decay=0.5, mask=[jnp.array(True), np.False_]))
    assert_close(train(tx, [jnp.ones(1)] * 2, [[jnp.zeros(1)] * 2])[0], [[0.5], [1]], 0)


def test_a_traced_rate_may_go_in_as_a_schedule():
    tx = optax.inject_hyperparams(lambda rate: transform(optim.sgd(lambda count: rate)))(0.25)
    assert_close(train(tx, [jnp.zeros(1)], [[jnp.ones(1)]] * 2)[0], [[-0.5]], 0)


@pytest.mark.parametrize("b1", [0.8, 0.0])
def test_every_number_may_be_traced(b1):
    def make(library, wrap):
        def rule(peak, b1, b2, eps, decay, limit, share):
            rate = library.linear_schedule(peak, 0.01, 4)
            base = library.adamw(rate, b1, b2, eps, weight_decay=decay)
            clip = library.clip_by_global_norm(limit)
            return wrap(library.chain(clip, library.schedule_free(base, peak, share)))

        return optax.inject_hyperparams(rule)(0.1, b1, 0.95, 1e-3, 0.1, 3, 0.8)

    def run(tx):
        params, state = train(tx, arrays(0), [arrays(1), arrays(2)])
        state.hyperparams.update(b1=jnp.float32(0.5), peak=jnp.float32(0.2))
        return stepper(tx)(params, state, arrays(3))[0]

    assert_close(run(make(optim, transform)), run(make(PEER, lambda tx: tx)))


@pytest.mark.parametrize(
    "make",
    [
        lambda lib: lib.sgd(lib.warmup_constant_schedule(0, 0.1, 2.5)),
        lambda lib: lib.sgd(lib.warmup_constant_schedule(0.05, 0.1, 0)),
        lambda lib: lib.sgd(lib.linear_schedule(0.1, -0.1, 3.5, -2)),
        lambda lib: lib.sgd(lib.linear_schedule(0.1, 0.0, 0)),
        lambda lib: lib.sgd(lib.warmup_cosine_decay_schedule(0, 0.1, 0.5, 3.5)),
        lambda lib: lib.sgd(-0.1, -0.5, 1),
        lambda lib: lib.adamw(-0.1, b1=-0.5, weight_decay=-0.1),
        lambda lib: lib.chain(lib.clip_by_global_norm(np.inf), lib.sgd(0.1)),
        lambda lib: lib.chain(lib.clip_by_global_norm(0), lib.sgd(0.1)),
        lambda lib: lib.schedule_free(lib.sgd(0.1), lambda n: n / 10, weight_lr_power=-1),
        lambda lib: lib.apply_if_finite(lib.sgd(0.1), np.inf),
    ],
)
def test_a_value_that_has_a_meaning_in_optax_has_the_same_here(make):
    gradients = [arrays(step) for step in range(1, 6)]
    ours, theirs = (train(tx, arrays(0), gradients) for tx in (transform(make(optim)), make(PEER)))
    assert_close(ours[0], theirs[0])


def test_lion_shows_a_nan_as_optax_does():
    for tx in (transform(optim.lion(1, weight_decay=0)), optax.lion(1, weight_decay=0)):
        (p,), _ = train(tx, [jnp.zeros(2)], [[np.float32([1, np.nan])]])
        np.testing.assert_array_equal(p, [-1, np.nan])


@pytest.mark.parametrize("state", [None, (), optax.EmptyState()])
def test_a_rule_without_state_takes_an_empty_one(state):
    gradients = [np.float32([3, 4])]
    for rule, expected in ((optim.sgd(2), [-6, -8]), (optim.clip_by_global_norm(1), [0.6, 0.8])):
        updates, after = transform(rule).update(gradients, state)
        assert_close(updates, [np.float32(expected)])
        assert after is state
    with refused("this rule's state is a dict"):
        transform(optim.adam(1)).update(gradients, state)


def test_a_model_may_have_leaves_that_are_not_arrays():
    eqx = pytest.importorskip("equinox")

    def run(library, wrap):
        def mask(model):
            return jax.tree.map(lambda leaf: getattr(leaf, "ndim", 0) > 1, model)

        model = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
        tx = wrap(library.adamw(0.1, weight_decay=0.5, mask=mask))
        state = tx.init(eqx.filter(model, eqx.is_array))

        def step(model, state):
            gradients = eqx.filter_grad(lambda model: model(jnp.ones(3)).sum())(model)
            seen = model if library is optim else eqx.filter(model, eqx.is_array)
            updates, state = tx.update(gradients, state, seen)
            return eqx.apply_updates(model, updates), state

        return eqx.filter(eqx.filter_jit(step)(*step(model, state))[0], eqx.is_array)

    assert_close(run(optim, transform), run(optax, lambda tx: tx))


def test_a_leaf_without_a_gradient_is_left_alone_and_an_integer_is_a_number():
    params = {"w": jnp.ones(2), "frozen": jnp.ones(2), "n": jnp.arange(2), "f": abs, "no": None}
    gradients = {"w": jnp.ones(2), "frozen": None, "n": jnp.int32([2, 4]), "f": None, "no": None}
    tx = transform(optim.schedule_free(optim.sgd(0.5, 0.5), 1))
    start = tx.init(params)
    updates, state = tx.update(gradients, start, params)
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(updates)) == gradients | {
        "w": [-0.5, -0.5],
        "n": [-1, -2],
    }
    assert jax.tree.structure(state) == jax.tree.structure(start)
    average = optim.schedule_free_eval_params(state, params)
    assert (average["f"], average["frozen"].tolist()) == (abs, [1, 1])

    params = {"w": jnp.ones(2), "n": jnp.arange(2)}
    gradients = jax.grad(lambda x: (x["w"] * x["n"]).sum(), allow_int=True)(params)
    after, _ = train(transform(optim.sgd(1, 0.5)), params, [gradients])
    assert (after["w"].tolist(), after["n"].tolist()) == ([1, 0], [0, 1])


def test_float64_gets_float64_arithmetic():
    def make(library):
        base = library.adamw(lambda count: 0.1, b1=0.8)
        clipped = library.chain(library.clip_by_global_norm(1), library.schedule_free(base, 0.1))
        return library.apply_if_finite(clipped, 2)

    with jax.enable_x64():
        start, gradients = arrays(0, np.float64), [arrays(i, np.float64) for i in range(1, 6)]
        actual, state = train(transform(make(optim)), start, gradients)
        expected, peer = train(make(PEER), start, gradients)
        actual += optim.schedule_free_eval_params(state, actual)
        expected += optax.contrib.schedule_free_eval_params(peer.inner_state[1], expected)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-14)


def test_a_bf16_average_that_needs_no_count_decays_under_a_constant_gradient():
    tx = optax.apply_if_finite(transform(optim.lion(0, b2=0.999)), 1)
    params = jnp.zeros(512, jnp.bfloat16)
    gradients = jnp.where(jnp.arange(3000) < 500, 1, 0.01).astype(jnp.bfloat16)

    def step(state, gradient):
        return tx.update(params + gradient, state, params)[1], None

    mu = jax.lax.scan(step, tx.init(params), gradients)[0].inner_state["lion_mu"]
    exact = 0.01 + (1 - 0.999**500 - 0.01) * 0.999**2500
    assert mu.dtype == jnp.bfloat16
    assert mu.astype(jnp.float32).mean() == pytest.approx(exact, rel=0.02)


def test_f16_parameters_take_adams_own_step():
    params = [jnp.zeros(4, jnp.float16)]
    actual, _ = train(transform(optim.adam(2**-10)), params, [[params[0] + 1e-3]] * 8)
    assert_close(actual, [np.full(4, -(2**-7))], 0)


def test_a_call_that_does_not_fit_is_refused_by_name():
    tx, params = transform(optim.lion(1)), {"w": jnp.ones(3)}
    state = tx.init(params)
    with refused("this rule reads the parameters"):
        tx.update(params, state)
    with refused("'lion_mu['w']' has shape (3,), but must have (2,)"):
        tx.update({"w": jnp.ones(2)}, state, {"w": jnp.ones(2)})
    with refused("argument 'params['w']' must be float64, float32, bfloat16 or float16, but got"):
        tx.init({"w": jnp.ones(3, jnp.complex64)})
    with refused("this rule's state is a dict of ['kiln_version_1', 'lion_mu']"):
        tx.update(params, transform(optim.adam(1)).init(params), params)
    with refused("must hold the state of one schedule_free rule"):
        optim.schedule_free_eval_params(state, params)
    with refused("must hold the state of one schedule_free rule"):
        optim.schedule_free_eval_params(object(), params)
    with refused("argument 'mask' must hold bools, but has the str 'no_decay'"):
        transform(optim.lion(1, mask={"w": "no_decay"})).update(params, state, params)
    with refused("sgd: argument 'nesterov' must be a bool"):
        jax.jit(optim.sgd)(0.1, 0.9, True)
    with refused("chain: it takes rules from kiln.optim, but got the GradientTransformation"):
        optim.chain(optax.sgd(1))
