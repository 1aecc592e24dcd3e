"""What trainers and schedulers read and change in the groups of kiln.torch.Optimizer."""

import copy

import pytest
import torch
from helpers import refused
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, OneCycleLR
from training import assert_same, give_gradients, parameters_of, resumed, train, weights

from kiln import optim
from kiln.torch import Optimizer

DESCENT = "fn descent(gradient: f32) -> f32 { return -gradient }"


def manuals_rule(warmup_steps=4):
    rate = optim.warmup_constant_schedule(0, 2.5e-3, warmup_steps)
    average = optim.schedule_free(optim.adamw(rate, b1=0), rate, state_dtype="float32")
    clipped = optim.chain(optim.clip_by_global_norm(1.0), average)
    return optim.apply_if_finite(optim.MultiSteps(clipped, 2), max_consecutive_errors=5)


def scheduled(optimizer, scheduler, steps):
    for step in steps:
        give_gradients(optimizer, step)
        optimizer.step()
        scheduler.step()
    return parameters_of(optimizer)


def two_groups(device="cpu"):
    first, *others = weights(device)
    return [{"params": [first], "name": "matrix"}, {"params": others, "name": "rest"}]


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda x: OneCycleLR(x, [0.1, 0.2], total_steps=9, max_momentum=[0.95, 0.9]),
        lambda x: CyclicLR(x, 0.01, 0.1, step_size_up=3),
    ],
    ids=["OneCycleLR", "CyclicLR"],
)
@pytest.mark.parametrize(
    ("rule", "original"),
    [(optim.adamw(1, weight_decay=0.01), torch.optim.AdamW), (optim.sgd(1), torch.optim.SGD)],
    ids=["adamw", "sgd"],
)
def test_a_scheduler_cycles_the_rate_and_the_momentum(rule, original, make_scheduler, device):
    pair = Optimizer(two_groups(device), rule), original(two_groups(device))
    torch.testing.assert_close(*(scheduled(x, make_scheduler(x), range(8)) for x in pair))


def test_a_momentum_that_a_group_raised_resumes():
    first = train(Optimizer(weights(), optim.sgd(0.1)), range(2))
    first.param_groups[0]["momentum"] = 0.5
    second = resumed(train(first, range(2, 4)), Optimizer, rule=optim.sgd(0.1))
    assert_same(*(parameters_of(train(x, range(4, 6))) for x in (first, second)))


def test_the_first_beta_is_schedule_frees_where_its_base_has_none():
    def rule(b1):
        return optim.schedule_free(optim.adam(0.1, b1=0), 0.1, b1)

    changed = Optimizer(two_groups(), rule(0.9))
    assert changed.defaults["betas"] == (0.9, 0.999)
    for group in changed.param_groups:
        group["betas"] = (0.5, 0.999)
    runs = changed, Optimizer(weights(), rule(0.5))
    assert_same(*(parameters_of(train(x, range(4))) for x in runs))
    changed.param_groups[1]["betas"] = (0.6, 0.999)
    with refused("all groups must have one 'betas[0]'"):
        changed.step()
    changed.param_groups[1]["betas"] = (0.5, 1)
    with refused("argument 'betas[1]' must lie in [0, 1), but got 1"):
        changed.step()


@pytest.mark.parametrize(
    ("rule", "lr", "rates"),
    [
        (optim.sgd(optim.warmup_constant_schedule(0, 4, 2)), 4, [0, 2, 4]),
        (optim.sgd(lambda count: 3 + count), 1, [3, 4, 5]),
        (optim.chain(optim.sgd(-2), optim.sgd(4)), 4, [8, 8, 8]),
        (optim.custom(DESCENT), 1, [1, 1, 1]),
    ],
    ids=["schedule", "function", "two rates", "no rate"],
)
def test_a_scheduler_scales_the_step_of_any_rule(rule, lr, rates, device):
    p = torch.zeros((), device=device, requires_grad=True)
    p.grad, optimizer = torch.ones_like(p), Optimizer([p], rule)
    scheduler = LambdaLR(optimizer, lambda step: 0.5**step)
    assert scheduler.get_last_lr() == [lr] == [optimizer.param_groups[0]["initial_lr"]]
    for _ in rates:
        optimizer.step()
        scheduler.step()
    assert p.item() == -sum(rate * 0.5**step for step, rate in enumerate(rates))


def test_a_group_turns_a_scheduled_decay_off():
    kept, decayed = (torch.ones((), requires_grad=True) for _ in range(2))
    groups = [{"params": [kept], "weight_decay": 0}, {"params": [decayed]}]
    kept.grad, decayed.grad = torch.zeros(()), torch.zeros(())
    Optimizer(groups, optim.lion(1, weight_decay=optim.linear_schedule(0.5, 0, 4))).step()
    assert (kept.item(), decayed.item()) == (1, 0.5)


def test_a_checkpoint_keeps_the_scale_of_a_schedule_and_not_its_peak():
    def rule(peak):
        return optim.sgd(optim.linear_schedule(peak, peak, 1))

    p = torch.zeros((), requires_grad=True)
    p.grad, saver, loader = torch.ones(()), Optimizer([p], rule(2)), Optimizer([p], rule(8))
    saver.param_groups[0]["lr"] /= 2
    loader.load_state_dict(saver.state_dict())
    loader.step()
    assert p.item() == -4


def test_eval_moves_the_weights_to_the_average_and_a_checkpoint_keeps_the_mode(device):
    schedulefree = pytest.importorskip("schedulefree")
    rule = optim.schedule_free(optim.adam(0.1, b1=0), 0.1)
    ours, theirs = (
        Optimizer(weights(device), rule),
        schedulefree.AdamWScheduleFree(weights(device), 0.1),
    )
    theirs.train()
    for optimizer in (ours, theirs):
        train(optimizer, range(5)).eval()
        optimizer.eval()
    torch.testing.assert_close(parameters_of(ours), parameters_of(theirs))
    assert_same(optim.schedule_free_eval_params(ours, parameters_of(ours)), parameters_of(ours))

    ours = resumed(ours, Optimizer, rule=rule)
    with refused("it is in eval mode; call its train() before step()"):
        train(ours, [5])
    for optimizer in (ours, theirs):
        optimizer.train()
        train(optimizer, range(5, 8))
    torch.testing.assert_close(parameters_of(ours), parameters_of(theirs))


def test_a_rule_without_an_average_ignores_the_mode():
    optimizer = Optimizer(weights(), optim.sgd(1))
    optimizer.eval()
    expected = train(torch.optim.SGD(weights(), 1), [0])
    assert_same(parameters_of(train(optimizer, [0])), parameters_of(expected))


def test_the_manuals_rule_trains_evaluates_and_resumes_under_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    start = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    arguments = {"max_steps": 12, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 9}
    arguments |= {"logging_steps": 3, "use_cpu": True, "report_to": [], "disable_tqdm": True}

    def run(folder, **options):
        model = copy.deepcopy(start)
        optimizer = Optimizer(model.parameters(), manuals_rule(2))
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path / folder, **arguments),
            train_dataset=data,
            eval_dataset=data,
            optimizers=(optimizer, None),
        )
        trainer.train(**options)
        return optimizer, trainer.state.log_history

    whole, log = run("whole")
    losses = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
    assert losses == sorted(set(losses), reverse=True)
    assert log[0]["learning_rate"] == pytest.approx(2.5e-3 * 10 / 12)
    saved = torch.load(tmp_path / "whole/checkpoint-9/optimizer.pt")
    assert not saved["param_groups"][0]["train_mode"]
    again, _ = run("again", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-9"))
    assert_same(parameters_of(again), parameters_of(whole))
