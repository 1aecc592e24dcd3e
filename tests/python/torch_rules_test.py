"""kiln.torch.Optimizer. jax_test.py compares its maths with optax's."""

import copy
import math

import pytest
import torch
from helpers import keys_loaded, refused
from training import assert_same, contents, give_gradients, parameters_of, resumed, train, weights

import kiln
from kiln import optim
from kiln.torch import Optimizer

RMSPROP = """
import optim

fn rmsprop(gradient: f32, nu: f32, learning_rate: f64, decay: f64) -> (f32, f32) {
  let mean_square = second_moment(nu, gradient, decay)
  return f32(-learning_rate) * gradient / (sqrt(mean_square) + 1e-8), mean_square
}"""


def averaged(state_dtype=None, rate=None):
    rate = rate or optim.warmup_constant_schedule(0, 0.1, 3)
    return optim.schedule_free(optim.adamw(rate, b1=0), rate, state_dtype=state_dtype)


def everything(state_dtype=None):
    inner = optim.chain(optim.clip_by_global_norm(1), averaged(state_dtype))
    return optim.apply_if_finite(optim.MultiSteps(inner, 2), 3)


def scalars(optimizer):
    group = optimizer.param_groups[0]
    return {name: x.to("cpu", copy=True) for name, x in group.items() if torch.is_tensor(x)}


def snapshot(optimizer):
    return contents(optimizer), scalars(optimizer)


@pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("checks", [False, True])
def test_accumulated_schedule_free_trains_bf16_and_keeps_its_dtypes(checks, state_dtype, device):
    rule = optim.MultiSteps(averaged(state_dtype), 2)
    params = [torch.nn.Parameter(p / 4) for p in weights(device, torch.bfloat16)]
    optimizer = Optimizer(params, optim.apply_if_finite(rule, 3) if checks else rule)
    for call in range(200):
        is_bad = checks and call == 51
        for p in params:
            p.grad = p.detach() * (math.nan if is_bad else 1)
        optimizer.step()
        assert optimizer.step_was_skipped == is_bad
        assert {name: x.dtype for name, x in optimizer.state[params[0]].items()} == {
            "multi_steps_is_empty": torch.bool,
            "adamw_missed_steps": torch.int32,
            "multi_steps_acc_grads": torch.float32,
            "schedule_free_z": state_dtype,
            "adamw_nu": torch.bfloat16,
        }
    for average in optim.schedule_free_eval_params(optimizer, params):
        assert average.dtype == torch.bfloat16
        assert average.abs().max() < 0.05


def test_groups_a_scheduler_and_one_norm_over_all_follow_torch(device):
    def run(make, clips):
        first, *others = params = weights(device)
        optimizer = make([{"params": [first], "weight_decay": 0.5}, {"params": others, "lr": 0.1}])
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        for step in range(8):
            give_gradients(optimizer, step)
            params[1].grad *= 10**step
            if clips:
                torch.nn.utils.clip_grad_norm_(params, 100)
            optimizer.step()
            scheduler.step()
        return params

    rule = optim.chain(optim.clip_by_global_norm(100), optim.adamw(0.01, weight_decay=0.01))
    before = keys_loaded()
    actual = run(lambda groups: Optimizer(groups, rule), clips=False)
    assert keys_loaded() - before <= 1
    torch.testing.assert_close(actual, run(lambda g: torch.optim.AdamW(g, 0.01), clips=True))


def test_thousands_of_tensors_in_two_dtypes_count_each_step_once(device):
    def run(pieces):
        whole = [torch.zeros(3000, dtype=t, device=device) for t in (torch.float32, torch.bfloat16)]
        params = [
            piece for both in zip(*(x.chunk(pieces) for x in whole), strict=True) for piece in both
        ]
        optimizer = Optimizer(params, everything(), state_dtype=torch.float32)
        for step in range(6):
            for p in params:
                p.grad = torch.full_like(p, 2**step)
            optimizer.step()
        return whole, scalars(optimizer)

    assert_same(run(1000), run(1))


def test_a_custom_rule_follows_its_original(device):
    ours = Optimizer(weights(device), optim.custom(RMSPROP, learning_rate=0.01, decay=0.99))
    theirs = torch.optim.RMSprop(weights(device))
    torch.testing.assert_close(*(parameters_of(train(x, range(5))) for x in (ours, theirs)))


@pytest.mark.parametrize("state_dtype", [None, torch.float32])
def test_a_run_resumes_to_the_bit_in_the_middle_of_a_round(state_dtype, device):
    def start():
        options = {"stochastic_rounding": True, "seed": 5, "state_dtype": state_dtype}
        return Optimizer(weights(device, torch.bfloat16), everything(), **options)

    expected, first = snapshot(train(start(), range(8))), train(start(), range(3))
    for second in (resumed(first, Optimizer, rule=everything()), copy.deepcopy(first)):
        assert_same(snapshot(train(second, range(3, 8))), expected)


def test_every_device_gives_the_same_bits(gpu):
    runs = [
        Optimizer(weights(device, torch.bfloat16), everything(), stochastic_rounding=True)
        for device in ("cpu", gpu)
    ]
    for run in runs:
        # Its sums take several rounds of the last join.
        large = parameters_of(run)[0].new_zeros(2500 * 2048 + 5, requires_grad=True)
        run.add_param_group({"params": [large]})
    assert_same(*(snapshot(train(run, range(6))) for run in runs))


def test_a_checkpoint_of_version_1_is_read():
    group = {"params": [0], "kiln_version": 1, "has_stepped": True, "lr": 1.0, "seed": 0}
    group |= {"state_dtype": None, "stochastic_rounding": False}
    group |= {
        "multi_steps_mini_step": torch.tensor(1),
        "multi_steps_gradient_step": torch.tensor(7),
    }
    state = {"multi_steps_acc_grads": torch.tensor([2.0]), "sgd_trace": torch.tensor([8.0])}
    p = torch.zeros(1, requires_grad=True)
    optimizer = Optimizer([p], optim.MultiSteps(optim.sgd(5, 0.5), 2))
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    p.grad = torch.tensor([4.0])
    optimizer.step()
    assert p.item() == -7
    with refused("the checkpoint has no 'adam_count'; another rule saved it"):
        Optimizer([p], optim.adam(1)).load_state_dict(optimizer.state_dict())
    with refused("the checkpoint is from another kind of optimizer"):
        Optimizer([p], optim.sgd(1)).load_state_dict(torch.optim.SGD([p]).state_dict())


@pytest.mark.parametrize(
    ("saver", "loader", "extra"),
    [
        (optim.MultiSteps(optim.adam(1), 2), optim.adam(1), "multi_steps_acc_grads"),
        (optim.apply_if_finite(optim.adam(1), 2), optim.adam(1), "skipped"),
        (optim.adam(1), optim.adam(optim.linear_schedule(1, 0, 5)), "lr"),
    ],
)
def test_a_checkpoint_with_more_than_the_rule_keeps_is_refused(saver, loader, extra):
    checkpoint = Optimizer(weights(), saver).state_dict()
    with refused(f"also has '{extra}'; another rule saved it"):
        Optimizer(weights(), loader).load_state_dict(checkpoint)


def test_a_run_goes_on_after_its_model_and_state_have_moved(gpu):
    def move(optimizer, device):
        for p, state in optimizer.state.items():
            p.data, p.grad = p.data.to(device), None
            state.update({name: x.to(device) for name, x in state.items()})
        return optimizer

    moved = train(move(train(Optimizer(weights(), everything()), range(3)), gpu), range(3, 6))
    still = train(Optimizer(weights(), everything()), range(6))
    runs = (move(moved, "cpu"), still)
    assert_same(*(optim.schedule_free_eval_params(x, parameters_of(x)) for x in runs))


def test_weights_may_be_loaded_after_an_early_checkpoint():
    early = Optimizer([torch.zeros_like(p, requires_grad=True) for p in weights()], averaged())
    early.load_state_dict(early.state_dict())
    for p, loaded in zip(parameters_of(early), weights(), strict=True):
        p.data.copy_(loaded)
    assert_same(optim.schedule_free_eval_params(early, parameters_of(early)), weights())
    expected = snapshot(train(Optimizer(weights(), averaged()), range(3)))
    assert_same(snapshot(train(early, range(3))), expected)


def test_a_missing_gradient_is_left_alone_or_counts_as_zero_in_a_round():
    def run(rule):
        a, b, frozen = (torch.ones(1, requires_grad=learns) for learns in (True, True, False))
        optimizer = Optimizer([a, b, frozen], rule)
        for gradient in (torch.ones(1), None):
            a.grad, b.grad = torch.ones(1), gradient
            optimizer.step()
        return a.item(), b.item(), frozen.item()

    assert run(optim.sgd(1, momentum=0.5)) == (-1.5, 0, 1)
    assert run(optim.MultiSteps(optim.sgd(1), 2)) == (0, 0.5, 1)


def test_a_parameter_that_thaws_in_a_round_finds_nothing_of_the_round_before():
    a, b = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = Optimizer([a, b], optim.MultiSteps(optim.sgd(1), 2))
    for gradient in (100.0, 100.0, None, 2.0):
        b.requires_grad_(gradient is not None)
        a.grad, b.grad = torch.ones(1), gradient and torch.tensor([gradient])
        optimizer.step()
    assert (a.item(), b.item()) == (-2, -101)


def test_a_schedule_cannot_change_its_count():
    def rate(count):
        count += 1
        return count

    p = torch.zeros((), requires_grad=True)
    p.grad, optimizer = torch.ones(()), Optimizer([p], optim.sgd(rate))
    for _ in range(3):
        optimizer.step()
    assert p.item() == -(1 + 2 + 3)


def test_a_rate_that_is_a_tensor_is_read_at_each_step(device):
    p, rate = torch.zeros((), device=device, requires_grad=True), torch.ones((), device=device)
    p.grad, optimizer = torch.ones_like(p), Optimizer([p], optim.MultiSteps(optim.sgd(rate), 1))
    optimizer.step()
    rate.fill_(10)
    optimizer.step()
    assert p.item() == -11


def test_a_first_group_that_stands_still_does_not_stop_the_average():
    still, *moving = weights()
    both = Optimizer([{"params": [still], "lr": 0}, {"params": moving}], averaged(rate=0.1))
    alone = Optimizer(weights(), averaged(rate=0.1))
    assert_same(contents(train(both, range(3)))[1:], contents(train(alone, range(3)))[1:])


@pytest.mark.parametrize(
    ("rate", "changes", "message"),
    [
        (1, {"weight_decay": 0.1}, "'weight_decay' must be 0, since the rule has no such setting"),
        (1, {"nesterov": True}, "a group cannot set 'nesterov'"),
        (1, {"betas": (0.9, 0.9)}, "may set only 'lr', 'weight_decay', 'momentum'"),
        (1, {"lr": math.nan}, "argument 'lr' must be finite, but got nan"),
        (
            lambda count: None,
            {},
            "argument 'learning_rate' must be a real scalar, but got the None",
        ),
        (lambda count: torch.ones(2), {}, "but got a tensor of shape [2]"),
    ],
)
def test_a_setting_that_goes_wrong_later_is_refused_by_the_step(rate, changes, message):
    optimizer = Optimizer(weights(), optim.sgd(rate))
    optimizer.param_groups[0].update(changes)
    with refused(message):
        train(optimizer, [0])
    assert_same(parameters_of(optimizer), weights())


@pytest.mark.parametrize(
    ("decay", "rule"), [("-1", "be 0 or more"), ("inf", "be finite"), ("nan", "be finite")]
)
def test_a_decay_that_goes_wrong_later_is_refused_by_the_step(decay, rule):
    optimizer = Optimizer(weights(), optim.adamw(1))
    optimizer.param_groups[0]["weight_decay"] = float(decay)
    with refused(f"argument 'weight_decay' must {rule}, but got {decay}"):
        train(optimizer, [0])
    assert_same(parameters_of(optimizer), weights())


def test_a_group_that_the_mask_does_not_cover_is_not_added():
    optimizer = Optimizer(weights(), optim.lion(1, mask=[True, False, True]))
    with refused("a list of 6 bools"):
        optimizer.add_param_group({"params": weights()})
    assert len(train(optimizer, [0]).state_dict()["state"]) == 3


def test_a_custom_rule_may_use_the_names_of_a_groups_keys():
    text = "fn f(g: f32, seed: f64, state_dtype: f64) -> f32 { return f32(seed + state_dtype) }"
    p = torch.zeros((), requires_grad=True)
    train(Optimizer([p], optim.custom(text, seed=1, state_dtype=2)), [0])
    assert p.item() == 3


def test_a_custom_rule_may_spell_the_name_of_a_function_that_composes_it():
    text = "fn add(g: f32, to: f64) -> f32 { return f32(to) }"
    p = torch.zeros((), requires_grad=True)
    train(Optimizer([p], optim.custom(text, to=3)), [0])
    assert p.item() == 3


@pytest.mark.parametrize(
    ("wrap", "depth"),
    [
        (optim.chain, 31),
        (lambda rule: optim.chain(optim.clip_by_global_norm(9), rule), 15),
        (lambda rule: optim.apply_if_finite(rule, 1), 13),
        (lambda rule: optim.MultiSteps(rule, 1), 11),
    ],
    ids=["chain", "clip", "apply_if_finite", "MultiSteps"],
)
def test_a_rule_nests_in_itself_as_deeply_as_the_limits_allow(wrap, depth):
    rule = optim.sgd(0.5)
    for _ in range(depth):
        rule = wrap(rule)
    p = torch.ones(2, requires_grad=True)
    p.grad = torch.tensor([3.0, -4.0])
    Optimizer([p], rule).step()
    assert p.tolist() == [-0.5, 3]


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler_unscales_before_the_norm_and_skips_everything(unscales_first, device):
    optimizer = Optimizer(weights(device), everything(), fused=True)
    scaler = torch.amp.GradScaler(device, backoff_factor=1 - 1e-9)
    scaler.scale(torch.ones((), device=device))
    for step in (0, 1, 2, None, 3):
        give_gradients(optimizer, step or 0)
        for p in parameters_of(optimizer):
            p.grad *= 65536
        if step is None:
            before, p.grad = snapshot(optimizer), p.grad + math.inf
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update(65536.0)
        assert optimizer.step_was_skipped == (step is None)
        if step is None:
            before[1]["skipped"] = torch.tensor(True)
            assert_same(snapshot(optimizer), before)
    expected = train(Optimizer(weights(device), everything()), range(4))
    assert_same(snapshot(optimizer), snapshot(expected))


@pytest.mark.parametrize("rule", [optim.adam(0.1), optim.lion(0.1, weight_decay=0)])
def test_a_grad_scaler_skips_an_inf_behind_a_proxy(rule, device):
    class Proxy:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    p = torch.zeros(3, device=device, requires_grad=True)
    optimizer, proxy, scaler = Optimizer([p], rule), Proxy(), torch.amp.GradScaler(device)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(p.sum() * (math.inf if step == 1 else 1)).backward()
        scaler.step(proxy)
        scaler.update()
        assert optimizer.step_was_skipped == (step == 1)
    assert p.tolist() == pytest.approx([-0.4] * 3)
    assert p.grad.tolist() == [1] * 3


def test_no_optimizer_holds_the_memory_of_anothers_state():
    def memory(optimizer):
        owners = [*optimizer.state.values(), *optimizer.param_groups]
        tensors = [x for owner in owners for x in owner.values() if torch.is_tensor(x)]
        return [x.data_ptr() for x in tensors + parameters_of(optimizer)]

    rule = everything()
    first, second, loaded = (train(Optimizer(weights(), rule), range(3)) for _ in range(3))
    loaded.load_state_dict(first.state_dict())
    copied = copy.deepcopy(first)
    addresses = [x for one in (first, second, loaded, copied) for x in memory(one)]
    assert len(set(addresses)) == len(addresses)


def test_a_refused_step_changes_only_the_counts_of_errors(device):
    optimizer = train(Optimizer(weights(device), everything()), range(3))
    tensors, before = snapshot(optimizer)
    parameters_of(optimizer)[0].grad[32, 64] = math.inf
    optimizer.step()
    assert_same(contents(optimizer), tensors)
    assert {name: x.item() for name, x in scalars(optimizer).items() if x != before[name]} == {
        "skipped": True,
        "apply_if_finite_last_finite": False,
        "apply_if_finite_notfinite_count": 1,
        "apply_if_finite_total_notfinite": 1,
    }


@pytest.mark.parametrize("rule", [everything(), averaged(rate=lambda count: 0.1 / (1 + count))])
def test_a_captured_step_replays_its_counts_and_skips(rule, gpu):
    captured, eager = (train(Optimizer(weights(gpu), rule), [0]) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for step in range(1, 7):
        give_gradients(eager, step)
        if step == 3 and "skipped" in scalars(eager):
            parameters_of(eager)[1].grad[0] = math.nan
        for ours, theirs in zip(parameters_of(captured), parameters_of(eager), strict=True):
            ours.grad.copy_(theirs.grad)
        graph.replay()
        eager.step()
    assert_same(snapshot(captured), snapshot(eager))


def test_stochastic_rounding_keeps_a_decay_that_bf16_would_lose(device):
    p = torch.ones(4096, dtype=torch.bfloat16, device=device, requires_grad=True)
    p.grad = torch.zeros_like(p)
    optimizer = Optimizer([p], optim.adamw(1e-3, weight_decay=0.1), stochastic_rounding=True)
    for _ in range(1000):
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(math.exp(-0.1), abs=2e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optim.adamw(math.inf), "adamw: argument 'learning_rate' must be finite"),
        (lambda: optim.adam("1e-3"), "adam: argument 'learning_rate' must be a scalar, but got"),
        (lambda: optim.adam(1, b1=abs), "adam: argument 'b1' must be a number"),
        (lambda: optim.adam(optim.sgd(1)), "'learning_rate' must be a number or a schedule"),
        (lambda: optim.sgd(1, nesterov=2), "sgd: argument 'nesterov' must be a bool"),
        (lambda: optim.sgd(1, nesterov=None), "'nesterov' must be a scalar, but got the None"),
        (lambda: optim.adam(1, b1=1), "adam: argument 'b1' must lie in (-1, 1), but got 1"),
        (lambda: optim.lion(1, mu_dtype=torch.int8), "'mu_dtype' must be float64, float32,"),
        (lambda: optim.clip_by_global_norm(-1), "argument 'max_norm' must be 0 or more"),
        (lambda: optim.MultiSteps(optim.sgd(1), 0), "'every_k_schedule' must be a whole number"),
        (lambda: optim.MultiSteps(optim.sgd(1), 2, True, abs), "'should_skip_update_fn' must be"),
        (lambda: optim.schedule_free(optim.sgd(1), 1, b1=0), "'b1' must lie in (0, 1], but got 0"),
        (lambda: optim.schedule_free(optim.clip_by_global_norm(1), 1), "takes no step"),
        (lambda: optim.chain(averaged(), averaged()), "chain: it would hold schedule_free twice"),
        (lambda: optim.chain(), "chain: it needs a rule"),
        (lambda: optim.chain(optim.linear_schedule(1, 0, 5)), "but got a schedule"),
        (lambda: optim.warmup_constant_schedule(0, 1, 0), "it would stay at 0 for ever"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 5, 5), "so it must be larger"),
        (lambda: optim.custom(RMSPROP, learning_rate=1), "rmsprop: argument 'decay' is missing"),
        (lambda: optim.custom(RMSPROP, decai=1), "parameter 'decai'; did you mean 'decay'?"),
        (lambda: Optimizer(weights(), optim.clip_by_global_norm(1)), "would add the gradients"),
        (lambda: Optimizer(weights(), averaged(), state_dtype=torch.float16), "'adamw_nu' would"),
        (lambda: Optimizer(weights(), 1e-3), "argument 'rule' must be a rule from kiln.optim"),
        (lambda: Optimizer(weights(), optim.lion(1, mask=[True])), "a list of 3 bools"),
        (lambda: Optimizer(weights(), optim.lion(1, mask=["no"] * 3)), "'mask' must hold bools"),
        (lambda: Optimizer(weights(), optim.lion(1, mask=optim.sgd(1))), "a list of 3 bools"),
        (lambda: Optimizer([{"params": weights(), "lr": -1}], averaged()), "must be 0 or more"),
        (lambda: Optimizer([{"params": weights(), "b2": 1}], averaged()), "cannot set 'b2'"),
    ],
)
def test_a_wrong_rule_is_refused_when_it_is_built(make, message):
    with refused(message):
        make()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fn f(g: f32) -> f32 {\n return h }", "<rule>:2:9: error: unknown name 'h'"),
        ("fn f(g: f32, rate: f32) -> f32 { return g }", "must return 2 f32"),
        ("fn f(g: f32, step: f64) -> f32 { return g }", "'step' is the step's number"),
        ("fn schedule_free(g: f32) -> f32 { return g }", "cannot be named 'schedule_free'"),
        ("const a = 1", "must hold a function"),
    ],
)
def test_wrong_text_is_refused_at_its_line(text, message):
    with pytest.raises(kiln.CompileError, match=message):
        optim.custom(text)


def test_clearing_the_state_starts_the_count_again():
    used = train(Optimizer(weights(), optim.adamw(0.1)), range(3))
    used.state.clear()
    fresh = Optimizer(copy.deepcopy(parameters_of(used)), optim.adamw(0.1))
    assert_same(snapshot(train(used, [3])), snapshot(train(fresh, [3])))


def test_the_first_group_must_stay_first():
    optimizer = Optimizer([{"params": [p]} for p in weights()], optim.adamw(0.1))
    optimizer.param_groups.reverse()
    with refused("its first group holds state that all groups share"):
        train(optimizer, [0])


@pytest.mark.parametrize("rule", [optim.lion, optim.adamw])
def test_a_flattened_checkpoint_loads_whole_or_is_refused(rule):
    from torch.distributed.checkpoint import state_dict as dcp

    options = dcp.StateDictOptions(flatten_optimizer_state_dict=True)
    model = torch.nn.ParameterList(weights())
    used = train(Optimizer(model.parameters(), rule(0.1)), range(2))
    saved = dcp.get_optimizer_state_dict(model, used, options=options)
    fresh = Optimizer(model.parameters(), rule(0.1))
    with refused("get_optimizer_state_dict must be called before it is set"):
        dcp.set_optimizer_state_dict(model, fresh, saved, options=options)
    dcp.get_optimizer_state_dict(model, fresh, options=options)
    dcp.set_optimizer_state_dict(model, fresh, saved, options=options)
    assert_same(snapshot(fresh), snapshot(used))
