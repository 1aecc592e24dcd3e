"""kiln.torch's optimizers beside the ones that they replace."""

import copy
import zlib

import numpy as np
import pytest
import torch
from helpers import keys_loaded, refused, run_python
from training import assert_same, contents, give_gradients, parameters_of, resumed, train, weights

import kiln
from kiln import optim
from kiln.torch import AdamW, Lion

both = pytest.mark.parametrize("optimizer_type", [Lion, AdamW])


def train_with_groups(optimizer_type, device, **options):
    """Two groups, a scheduler, a closure, and a parameter that often has no gradient."""
    first, *others = weights(device)
    groups = [{"params": [first], "weight_decay": 0.1}, {"params": others, "betas": (0.8, 0.95)}]
    optimizer = optimizer_type(groups, lr=1e-2, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    for step in range(10):

        def closure(step=step):
            assert torch.is_grad_enabled()
            give_gradients(optimizer, step)
            if step % 3 == 0:
                others[0].grad = None
            return step

        assert optimizer.step(closure) == step
        scheduler.step()
    return contents(optimizer)


@pytest.mark.parametrize("decoupled", [False, True])
def test_lion_has_the_bits_of_lion_pytorch(device, decoupled):
    peer = pytest.importorskip("lion_pytorch").Lion
    assert_same(
        train_with_groups(Lion, device, decoupled_weight_decay=decoupled, use_triton=True),
        train_with_groups(peer, device, decoupled_weight_decay=decoupled),
    )


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}], ids=str)
def test_adamw_follows_torch(device, options):
    torch.testing.assert_close(
        train_with_groups(AdamW, device, **options),
        train_with_groups(torch.optim.AdamW, device, **options),
        rtol=1e-6,
        atol=1e-6,
    )


@both
def test_a_tensor_lr_acts_as_its_value(optimizer_type, device):
    expected = contents(train(optimizer_type(weights(device), lr=0.125), range(3)))
    for lr in (torch.tensor(0.125), torch.tensor([0.125], device=device), np.float32(0.125)):
        assert_same(contents(train(optimizer_type(weights(device), lr=lr), range(3))), expected)


@both
def test_state_follows_its_parameter_in_any_order(optimizer_type):
    optimizer = train(optimizer_type(weights()), [0])
    first = parameters_of(optimizer)[0]
    optimizer.state[first] = optimizer.state.pop(first)
    expected = contents(train(optimizer_type(weights()), range(3)))
    assert_same(contents(train(optimizer, range(1, 3))), expected)


def test_neither_lr_nor_step_enters_the_key(device):
    optimizer = train(AdamW(weights(device)), [0])
    before = keys_loaded()
    for step in range(1000):
        optimizer.param_groups[0]["lr"] = 1e-3 / (step + 1)
        optimizer.step()
    assert keys_loaded() == before
    assert [x["step"] for x in contents(optimizer)] == [1001] * 3


@pytest.mark.parametrize(
    "make",
    [
        Lion,
        AdamW,
        kiln.torch.Lion8bit,
        kiln.torch.AdamW8bit,
        lambda params: kiln.torch.Optimizer(params, optim.adamw(1e-3)),
    ],
)
def test_a_rate_that_a_scheduler_rounds_to_just_under_0_steps_and_resumes(make):
    optimizer = make(weights())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, end_factor=0, total_iters=5)
    for step in range(7):
        train(optimizer, [step])
        scheduler.step()
    assert -1e-15 < optimizer.param_groups[0]["lr"] < 0
    assert_same(*(contents(train(run, [7])) for run in (resumed(optimizer, make), optimizer)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_distributed_checkpoint_of_torchs_adamw_loads(is_flat, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=is_flat)
    theirs, ours = train(torch.optim.AdamW(weights(), lr=0.5), range(3)), AdamW(weights())
    source, model = (torch.nn.ParameterList(parameters_of(run)) for run in (theirs, ours))
    saved = state_dict.get_optimizer_state_dict(source, theirs, options=options)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    state = state_dict.get_optimizer_state_dict(model, ours, options=options)
    planner = checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    checkpoint.load(state, checkpoint_id=tmp_path, planner=planner)
    state_dict.set_optimizer_state_dict(model, ours, state, options=options)
    assert_same(list(ours.state.values()), list(theirs.state.values()))
    assert ours.param_groups[0]["lr"] == 0.5


@both
def test_a_fault_in_the_last_group_changes_nothing(optimizer_type, device):
    optimizer = train(optimizer_type([{"params": [p]} for p in weights(device)]), [0])
    before = contents(optimizer)
    for lr, problem in (("x", "must be a real scalar"), (float("nan"), "must be finite")):
        optimizer.param_groups[-1]["lr"] = lr
        with refused(f"argument 'lr' {problem}"):
            optimizer.step()
    assert_same(contents(optimizer), before)


@both
@pytest.mark.parametrize("faulty", [0, 1])
def test_a_faulty_tensor_in_any_group_changes_nothing(optimizer_type, faulty, device):
    parameters = weights(device)
    optimizer = train(optimizer_type([{"params": [p]} for p in parameters]), [0])
    before, versions = contents(optimizer), [p._version for p in parameters]
    state = optimizer.state[parameters[faulty]]
    moment = state["exp_avg"]
    for wrong, problem in ((moment._neg_view(), "is a lazily negated"), (moment[1:], "must have")):
        state["exp_avg"] = wrong
        with refused(f"argument 'm[0]' {problem}"):
            optimizer.step()
    state["exp_avg"] = moment
    assert_same(contents(optimizer), before)
    assert [p._version for p in parameters] == versions
    optimizer.step()
    assert [p._version for p in parameters] == [version + 1 for version in versions]


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": "x"}, "'lr' must be a real scalar, but got the str 'x'"),
        ({"lr": torch.ones(2)}, "'lr' must be a real scalar, but got a tensor of shape [2]"),
        ({"lr": -1}, "'lr' must be"),
        ({"betas": (0.9, 1.5)}, "'betas' must lie in [0, 1"),
        ({"betas": 0.9}, "'betas' must be a pair"),
        ({"state_dtype": torch.int8}, "'state_dtype' must be"),
        ({"seed": -1}, "'seed' must lie in"),
    ],
)
def test_a_wrong_option_is_refused_at_once(optimizer_type, options, message):
    with refused(f"{optimizer_type.__name__}: argument {message}"):
        optimizer_type(weights(), **options)


def test_a_group_that_asks_for_coupled_decay_is_refused_and_a_checkpoint_of_adam_is_not():
    with refused("AdamW: a group cannot turn 'decoupled_weight_decay' off"):
        AdamW([{"params": weights(), "decoupled_weight_decay": False}])
    adam = train(torch.optim.Adam(weights(), weight_decay=0.1), [0])
    runs = (train(resumed(adam, kind), [1]) for kind in (AdamW, torch.optim.AdamW))
    torch.testing.assert_close(*map(contents, runs))


def test_loaded_state_is_never_that_of_the_optimizer_that_saved_it():
    source = train(AdamW(weights(), amsgrad=True), [0])
    before, checkpoint, other = contents(source), source.state_dict(), AdamW(weights())
    checkpoint["param_groups"][0]["amsgrad"] = False
    other.load_state_dict(checkpoint)
    other.param_groups[0]["amsgrad"] = True
    train(other, [1])
    assert_same(contents(source), before)


def test_a_sparse_gradient_is_refused_as_such():
    p = torch.ones(4, requires_grad=True)
    p.grad = torch.ones(4).to_sparse()
    with refused("argument 'g[0]' is sparse, but must be dense"):
        AdamW([p]).step()


@both
def test_checkpoints_load_in_both_directions(optimizer_type, device):
    peer = pytest.importorskip("lion_pytorch").Lion if optimizer_type is Lion else torch.optim.AdamW
    expected = contents(train(peer(weights(device), lr=0.01), range(6)))
    for first, second in ((optimizer_type, peer), (peer, optimizer_type)):
        optimizer = resumed(train(first(weights(device), lr=0.01), range(3)), second)
        actual = contents(train(optimizer, range(3, 6)))
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@both
@pytest.mark.parametrize("state_dtype", [torch.float32, None])
def test_a_run_resumes_to_the_bit(optimizer_type, state_dtype, device):
    options = {"state_dtype": state_dtype, "stochastic_rounding": True, "seed": 2**63 + 5}
    optimizer = train(optimizer_type(weights(device, torch.bfloat16), **options), range(3))
    copies = [resumed(optimizer, optimizer_type), copy.deepcopy(optimizer)]
    expected = contents(train(optimizer, range(3, 6)))
    assert expected[0]["exp_avg"].dtype == (state_dtype or torch.bfloat16)
    for other in copies:
        assert_same(contents(train(other, range(3, 6))), expected)


def test_a_checkpoint_that_does_not_fit_is_refused_whole():
    optimizer = train(AdamW(weights()), [0])
    before = contents(optimizer)
    newer = train(AdamW(weights()), range(2)).state_dict()
    newer["param_groups"][0]["kiln_version"] = 2
    for checkpoint, message in (
        (newer, "has version 2, but this Kiln reads version 1"),
        (train(Lion(weights()), [0]).state_dict(), "parameter 0 has no 'exp_avg_sq'"),
        (train(AdamW(weights()[::-1]), [0]).state_dict(), "has an 'exp_avg' of shape []"),
        (AdamW(weights()[:2]).state_dict(), "has groups of [2] parameters"),
    ):
        with refused(message):
            optimizer.load_state_dict(checkpoint)
    assert_same(contents(optimizer), before)


def test_stochastic_rounding_keeps_a_decay_that_bf16_would_lose(device):
    means = []
    for is_stochastic in (False, True):
        p = torch.ones(4096, dtype=torch.bfloat16, device=device)
        p.grad = torch.zeros_like(p)
        optimizer = AdamW([p], lr=1e-3, weight_decay=0.01, stochastic_rounding=is_stochastic)
        for _ in range(10_000):
            optimizer.step()
        means.append(p.double().mean().item())
    assert means == [1, pytest.approx((1 - 1e-5) ** 10_000, abs=2e-3)]


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [(torch.bfloat16, -1.5, 2**-7), (torch.float16, -1.5, 2**-10), (torch.float16, 0, 2**-24)],
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, start, spacing, device):
    def stepped(seed):
        pair = [torch.full((1 << 16,), start, dtype=dtype, device=device) for _ in range(2)]
        for p in pair:
            p.grad = torch.ones_like(p)
        Lion(pair, lr=spacing / 4, stochastic_rounding=True, seed=seed).step()
        return [(start - p.double()) / spacing for p in pair]

    first, second = stepped(seed=0)
    assert first.unique().tolist() == [0, 1]
    assert first.mean().item() == pytest.approx(0.25, abs=0.01)
    assert not torch.equal(first, second)
    assert not torch.equal(first, stepped(seed=1)[0])


@pytest.mark.parametrize(
    ("optimizer_type", "dtype", "checksum"),
    [
        (Lion, torch.bfloat16, 0xD6D35094),
        (Lion, torch.float16, 0x646639AD),
        (AdamW, torch.bfloat16, 0x2C8C308A),
        (AdamW, torch.float16, 0xF8646544),
    ],
)
def test_stochastic_rounding_has_fixed_bits(optimizer_type, dtype, checksum, device):
    """On every device and in every release, or a checkpoint would not resume exactly."""
    p = ((torch.arange(5001) % 255 - 127) / 128).to(device, dtype)
    p.grad = p.flip(0)
    options = {"state_dtype": dtype} if optimizer_type is Lion else {}
    optimizer = optimizer_type([p], lr=1e-3, stochastic_rounding=True, seed=2**40 + 1, **options)
    for _ in range(5):
        optimizer.step()
    bits = torch.cat([p, optimizer.state[p]["exp_avg"]]).view(torch.int16)
    assert zlib.crc32(bits.cpu().numpy()) == checksum


@both
def test_stochastic_rounding_does_not_depend_on_the_layout(optimizer_type, device):
    rows = weights(device, torch.bfloat16)[0].detach()
    columns = rows.T.contiguous().T
    for p in (rows, columns):
        p.grad = torch.ones_like(p)
        optimizer_type([p], stochastic_rounding=True).step()
    assert_same(columns, rows)


@both
def test_a_captured_step_replays_with_the_current_lr_and_count(optimizer_type, gpu):
    lr = torch.tensor(0.5, device=gpu)
    captured, eager = (
        train(optimizer_type(weights(gpu, torch.bfloat16), lr=lr, stochastic_rounding=True), [0])
        for _ in range(2)
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        lr.mul_(0.5)
        graph.replay()
        eager.step()
    assert_same(contents(captured), contents(eager))


def test_a_momentum_on_the_device_is_refused_without_its_buffer(device):
    def step():
        kiln.kernel("sgd")(p, torch.ones_like(p), lr=1, momentum=torch.tensor(0.9, device=device))
        p.cpu()
        kiln.check()

    p = torch.ones(4, device=device)
    with refused("momentum needs argument 'm'"):
        step()
    assert_same(p, torch.ones_like(p))


def test_500_tensors_take_few_launches(device):
    parameters = [torch.zeros(16, device=device) for _ in range(500)]
    before = kiln.stats()["launches"]
    train(Lion(parameters, lr=0.5), [0])
    assert kiln.stats()["launches"] - before <= 2
    assert all(torch.equal(p, -0.5 * p.grad.sign()) for p in parameters)


def test_a_lightning_run_with_a_numpy_lr_compiles_once(tmp_path, device):
    pytest.importorskip("lightning")
    script = f"""
        import lightning, numpy as np, torch, kiln, kiln.torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer, self.losses = torch.nn.Linear(8, 1), []

            def training_step(self, x):
                loss = (self.layer(x) - x.sum(1, keepdim=True)).square().mean()
                self.losses.append(loss.item())
                return loss

            def configure_optimizers(self):
                lion = kiln.torch.Lion(self.parameters(), lr=np.logspace(-1, 0)[0], use_triton=True)
                scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(lion, 40)
                return [lion], [dict(scheduler=scheduler, interval="step")]

        torch.manual_seed(0)
        model = Model()
        trainer = lightning.Trainer(accelerator="{device}", devices=1, max_epochs=1, logger=False,
                                    enable_progress_bar=False, enable_model_summary=False)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40 * 32, 8), batch_size=32))
        print(kiln.stats(), model.losses[-1] < model.losses[0] / 20)
    """
    assert run_python(script, tmp_path) == "{'compiles': 1, 'disk_hits': 0, 'launches': 40} True"
