"""A rule's state under optax's tools, and the checkpoints of optax and of release 0.1."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import rule_checkpoints as released
from helpers import refused
from jax_helpers import jax, jnp
from jax_rules import (
    PEER,
    SEEDS,
    Nesting,
    arrays,
    assert_close,
    assert_same,
    optax,
    resume,
    stepper,
    train,
    whole_chain,
)

from kiln import optim
from kiln.jax import restore, transform

serialization = pytest.importorskip("flax.serialization")
# Five calls end in the middle of the whole chain's round.
BEFORE, AFTER = [arrays(step) for step in range(1, 6)], [arrays(step) for step in range(6, 12)]
CHAIN = transform(whole_chain(optim))


def go_on(tx, params, state):
    step = stepper(tx)
    return resume(lambda p, g, s: step(p, s, g), params, state, AFTER)[0]


def on_host(state):
    return jax.tree.map(np.asarray, state)


@pytest.fixture(scope="module")
def peer_run():
    params, state = train(whole_chain(PEER), arrays(0), BEFORE)
    return params, state, go_on(whole_chain(PEER), params, state)


@pytest.fixture(scope="module")
def own_run():
    return train(CHAIN, arrays(0), BEFORE)


@pytest.fixture
def orbax():
    return pytest.importorskip("orbax.checkpoint").PyTreeCheckpointer()


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_flax_loads_the_checkpoint_of_a_random_nesting_in_optax(seed):
    ours, theirs = (Nesting(library, seed).rule(depth=3) for library in (optim, PEER))
    params, saved = train(theirs, arrays(0), BEFORE)
    tx = transform(ours)
    state = serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
    assert_close(go_on(tx, params, state), go_on(theirs, params, saved))


RULES = {
    "ema": lambda lib, ema: lib.chain(lib.sgd(0.1), ema(0.8)),
    "lamb": lambda _, lamb: lamb(0.1, weight_decay=0.1),
    "adafactor": lambda _, adafactor: adafactor(0.1, min_dim_size_to_factor=8, momentum=0.5),
    "schedule_free_adamw": lambda _, rule: rule(0.1, warmup_steps=3, weight_decay=0.1),
    "schedule_free_sgd": lambda _, rule: rule(0.1, warmup_steps=3, weight_decay=0.1),
    "multi_transform": lambda lib, rule: rule(
        {"z": lib.adam(0.1), "a": lib.adam(0.2, 0.5), "m": lib.sgd(0.1)}, ["z", "m", "a"]
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_goes_on_in_place_from_the_checkpoint_of_optax(name):
    theirs = RULES[name](optax, getattr(optax, name, None) or getattr(optax.contrib, name))
    tx = transform(RULES[name](optim, getattr(optim, name)))
    params, saved = train(theirs, arrays(0), BEFORE)
    state = serialization.from_bytes(tx.init(params), serialization.to_bytes(saved))
    assert_close(resume(jax.jit(tx.step), params, state, AFTER)[0], go_on(theirs, params, saved))


def test_a_step_takes_the_state_of_optax_as_it_is(peer_run):
    params, saved, expected = peer_run
    params, state = resume(jax.jit(CHAIN.step), params, saved, AFTER)
    assert_close(params, expected)
    assert jax.tree.structure(state) == jax.tree.structure(CHAIN.init(params))


def test_restore_takes_what_orbax_reads_of_optax(peer_run, orbax, tmp_path):
    params, saved, expected = peer_run
    orbax.save(tmp_path / "run", {"params": params, "state": saved})
    target = {"params": arrays(0), "state": CHAIN.init(params)}
    run = restore(target, on_host(orbax.restore(tmp_path / "run")))
    assert_close(go_on(CHAIN, run["params"], run["state"]), expected)


def test_a_train_state_of_optax_loads_with_kilns_rule_inside_optaxs_wrappers():
    from flax.training.train_state import TrainState

    def start(library, wrap):
        def make(rate):
            return optax.chain(optax.zero_nans(), wrap(library.adamw(rate)))

        params = dict(zip("abc", arrays(0), strict=True))
        tx = optax.inject_hyperparams(make)(0.1)
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    saved, fresh = step(step(start(optax, lambda tx: tx))), start(optim, transform)
    for state in (
        serialization.from_bytes(fresh, serialization.to_bytes(saved)),
        restore(fresh, saved),
    ):
        assert_close(step(state).params, step(saved).params)


def test_state_from_optax_takes_kilns_dtypes_and_its_own_entries_start_afresh():
    params = [jnp.ones(2, jnp.float16), jnp.ones(2)]
    saved = PEER.schedule_free(optax.lion(0.1), 0.1).init(params)
    tx = transform(optim.schedule_free(optim.lion(0.1), 0.1), stochastic_rounding=True)
    fresh = tx.init(params)
    state = restore(fresh, saved)
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, fresh)
    assert state["calls"] == 0


def test_an_accumulator_that_skips_by_a_function_loads():
    ours, theirs = (
        x.MultiSteps(x.sgd(1, 0.5), 2, True, optax.skip_not_finite) for x in (optim, PEER)
    )
    params, saved = train(theirs, arrays(0), BEFORE)
    assert_close(go_on(transform(ours), params, saved), go_on(theirs, params, saved))


@pytest.mark.parametrize(
    ("ours", "theirs", "problem"),
    [
        (optim.lion(1), optax.adam(1), "lion keeps ['mu'], where it has ['count', 'mu', 'nu']"),
        (optim.adam(1), optax.lion(1), "adam keeps ['count', 'mu', 'nu'], where it has ['count',"),
        (optim.sgd(1, 0.5), optax.chain(*[optax.sgd(1, 0.5)] * 2), "has ['trace', 'trace']"),
        (optim.MultiSteps(optim.sgd(1), 2), optax.sgd(1), "multi_steps keeps ['acc_grads',"),
        (optim.chain(*[optim.lion(1)] * 2), optax.chain(optax.lion(1)), "chain holds 2 rules"),
    ],
)
def test_the_state_of_another_nesting_is_refused_by_name(ours, theirs, problem):
    with refused(problem):
        restore(transform(ours).init(arrays(0)), theirs.init(arrays(0)))


def test_the_state_of_another_model_or_format_is_refused_by_name():
    fresh, peer = transform(optim.lion(1)).init({"w": jnp.ones(3)}), optax.lion(1)
    for saved, problem in (
        (peer.init({"w": jnp.ones(2)}), "'lion_mu['w']' has shape (2,), but must have (3,)"),
        (peer.init({"v": jnp.ones(3)}), "it has no 'lion_mu['w']'"),
        (peer.init({"w": jnp.ones(3), "x": 1.0}), "has a leaf at 'x', but no parameter is"),
        ({"kiln_version_1": ()}, "it has no 'lion_mu'"),
        (
            transform(optim.MultiSteps(optim.lion(1), 2)).init({"w": jnp.ones(3)}),
            "it also has 'multi_",
        ),
        ({"kiln_version_2": ()}, "is kiln_version_2, and this release reads kiln_version_1"),
    ):
        with refused(problem):
            restore(fresh, saved)
    with refused("argument 'saved' has nothing for 'target['state']'"):
        restore({"state": fresh}, {"opt": fresh})


def test_orbax_stores_state_as_the_plain_dict_of_release_0_1(own_run, orbax, tmp_path):
    params, state = own_run
    plain, fresh = dict(state), CHAIN.init(params)
    orbax.save(tmp_path / "old", plain)
    orbax.save(tmp_path / "new", state)
    assert_same(orbax.restore(tmp_path / "old", item=fresh), state)
    assert_same(orbax.restore(tmp_path / "new", item=fresh), state)
    assert_same(orbax.restore(tmp_path / "new", item=dict(fresh)), plain)
    assert_same(restore(fresh, orbax.restore(tmp_path / "old")), state)


@pytest.mark.parametrize("name", ["lion", "nesting"])
def test_a_checkpoint_of_release_0_1_goes_on_in_place_with_masters(name):
    file = Path(__file__).parents[1] / "compatibility/0.1/rules.msgpack"
    saved = serialization.msgpack_restore(file.read_bytes())[name]
    tx = transform(released.RULES[name], master_weights=True)
    state = restore(tx.init(saved["weights"]), serialization.msgpack_restore(saved["state"]))
    gradients = map(released.jax_arrays, released.AFTER)
    later, _ = resume(jax.jit(tx.step), saved["weights"], state, gradients)
    assert np.abs(saved["later"][0] - saved["weights"][0]).max() > 0.05
    # 0.1 rounded the 16-bit weights at each step.
    for ours, theirs, tolerance in zip(later, saved["later"], (1e-6, 1e-2, 2e-3), strict=True):
        assert_close(ours, theirs, tolerance)


def test_state_survives_pickles_and_copies(own_run):
    _, state = own_run
    for other in (pickle.loads(pickle.dumps(state)), copy.deepcopy(state), copy.copy(state)):
        assert_same(other, state)


def test_a_step_can_be_exported(own_run):
    pytest.importorskip("flatbuffers")
    arguments, step = (own_run[0], AFTER[0], own_run[1]), jax.jit(CHAIN.step)
    if jax.device_count() > 1:
        # What partitions a call among devices is a Python function, which no export holds.
        mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))
        arguments = jax.device_put(arguments, jax.NamedSharding(mesh, jax.P()))
    checks = [jax.export.DisabledSafetyCheck.custom_call("kiln_kernel_v2")]
    text = jax.export.export(step, disabled_checks=checks)(*arguments).serialize()
    assert_same(jax.export.deserialize(text).call(*arguments), step(*arguments))


NAMES = "count nu z b1 weight_sum max_lr step_count mini_step gradient_step acc_grads"


@pytest.mark.parametrize("name", [*NAMES.split(), "notfinite_count", "last_finite"])
def test_get_finds_what_it_finds_in_optax(name, own_run, peer_run):
    (_, expected), *_ = optax.tree.get_all_with_path(peer_run[1], name)
    assert_close(optax.tree.get(own_run[1], name), expected)


def test_get_and_set_reach_each_use_of_a_name():
    tx = transform(optim.chain(optim.adam(1), optim.adam(1)))
    state = tx.init(jnp.ones(2))
    state["adam2_count"] = jnp.int32(5)
    assert [x for _, x in optax.tree.get_all_with_path(state, "count")] == [0, 5]
    with pytest.raises(KeyError, match="multiple values"):
        optax.tree.get(state, "count")
    assert optax.tree.get(state, "trace", "none") == "none"

    changed = optax.tree.set((state,), count=jnp.int32(9), mu=jnp.ones(2))[0]
    assert jax.tree.structure(changed) == jax.tree.structure(state)
    assert (changed["adam_count"], changed["adam2_count"], state["adam_count"]) == (9, 9, 0)
    assert (changed["adam2_mu"].tolist(), changed["adam2_nu"].tolist()) == ([1, 1], [0, 0])
    changed = optax.tree.set(state, lambda _, value: value == 5, count=jnp.int32(9))
    assert (changed["adam_count"], changed["adam2_count"]) == (0, 9)


def test_optax_sets_a_rate_around_the_state_and_maps_its_trees():
    tx = optax.inject_hyperparams(lambda rate: transform(optim.sgd(rate, 0.5)))(1.0)
    state = optax.tree.set(tx.init([jnp.ones(2)]), rate=jnp.float32(3))
    assert tx.update([jnp.ones(2)], state)[0][0].tolist() == [-3, -3]
    state = optax.tree.map_params(CHAIN, lambda _: "tree", CHAIN.init([jnp.ones(2)]))
    assert (state["adamw_nu"], state["adamw_count"]) == (["tree"], 0)


def test_the_optimizer_of_nnx_keeps_the_state():
    nnx = pytest.importorskip("flax.nnx")

    def run(tx):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(3)).sum())(model))

        for _ in range(3):
            step(model, optimizer)
        return nnx.state(model), optax.tree.get(optimizer.opt_state, "mu")

    assert_close(run(transform(optim.adam(0.1))), run(optax.adam(0.1)))
