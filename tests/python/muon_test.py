"""kiln.torch.Muon beside torch's own."""

import copy

import muon_ranks
import pytest
import torch
from helpers import refused
from process_group import results_of_two_ranks
from torch.testing import assert_close
from training import assert_same, contents, give_gradients, parameters_of, resumed, train

import kiln
from kiln.torch import AdamW, Muon

# All have aligned rows, and so share a binary.
SHAPES = [(40, 72), (136, 24), (72, 72), (1, 8)]


def zeros(shapes=SHAPES, device="cpu", dtype=torch.float32):
    return [torch.nn.Parameter(torch.zeros(shape, device=device, dtype=dtype)) for shape in shapes]


def assert_near(ours, theirs, tolerance=0.03):
    """A sum that rounds the other way in bfloat16 moves a result by about 1%."""
    for x, y in zip(ours, theirs, strict=True):
        assert (x.cpu().double() - y.cpu().double()).norm() <= tolerance * y.double().norm().cpu()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.3, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 2},
        {"ns_steps": 2, "ns_coefficients": (2, -1.5, 0.5), "eps": 30.0, "lr": torch.tensor([0.1])},
    ],
    ids=["defaults", "plain momentum", "other iteration"],
)
def test_steps_follow_torchs(device, options):
    options = {"lr": 0.1} | options
    ours, theirs = (
        train(kind(zeros(device=device), **options), range(3)) for kind in (Muon, torch.optim.Muon)
    )
    assert_near(parameters_of(ours), parameters_of(theirs))
    for own, other in zip(contents(ours), contents(theirs), strict=True):
        assert own.keys() == other.keys()
        assert_close(own["momentum_buffer"], other["momentum_buffer"])


def test_ragged_and_transposed_matrices_follow_torchs(device):
    def weights():
        odd = zeros([(33, 65), (131, 7), (5, 1), (0, 3)], device)
        return [*odd, torch.nn.Parameter(torch.zeros(72, 24, device=device).T)]

    ours, theirs = (train(kind(weights(), 0.1), range(2)) for kind in (Muon, torch.optim.Muon))
    assert_near(parameters_of(ours), parameters_of(theirs))


def test_large_matrices_follow_torchs_through_several_waves(gpu):
    shapes = [(768, 2304), (1032, 520), (1024, 1024), (1280, 1288)] * 2 + [(8192, 2048)] * 16
    optimizers = [kind(zeros(shapes, gpu), 0.1) for kind in (Muon, torch.optim.Muon)]
    for own, other in zip(*map(parameters_of, optimizers), strict=True):
        own.grad = other.grad = torch.randn_like(own)
    torch.cuda.reset_peak_memory_stats()
    optimizers[0].step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.2 * 2**30
    optimizers[1].step()
    assert_near(*map(parameters_of, optimizers))


def test_orthogonalize_follows_the_iteration_in_f64(device):
    x = [torch.randn(shape, device=device).bfloat16() for shape in [(264, 520), (2, 200, 136)]]
    y = [torch.empty_like(t) for t in x]
    kiln.kernel("orthogonalize")(x, y)
    exact = [t.double() / t.double().norm(dim=(-2, -1), keepdim=True) for t in x]
    for _ in range(5):
        grams = [t @ t.mT for t in exact]
        exact = [
            3.4445 * t + (2.0315 * a @ a - 4.775 * a) @ t for t, a in zip(exact, grams, strict=True)
        ]
    assert_near(y, exact)


def test_heads_and_experts_step_as_separate_matrices(device):
    cut, stacked, deep = zeros([(72, 40), (3, 24, 40), (3, 1, 24, 40)], device)
    apart = zeros([(24, 40)] * 3, device)
    gradient = torch.randn(3, 24, 40, device=device)
    for p, g in zip([cut, stacked, deep, *apart], [gradient] * 3 + list(gradient), strict=True):
        p.grad = g.view_as(p)
    groups = [{"params": cut, "heads": 3}, {"params": deep, "use_muon": True}]
    Muon([*groups, {"params": [stacked, *apart]}]).step()
    assert apart[0].any()
    for p in (cut, stacked, deep):
        assert_same(p.view(3, 24, 40), torch.stack(apart))


def test_other_parameters_take_adamws_steps(device):
    shapes = [(9,), (), (4, 2, 3, 3), (16, 8)]
    ours, theirs = zeros(shapes, device), zeros(shapes, device)
    groups = [{"params": ours[:3]}, {"params": ours[3:], "use_muon": False}]
    train(Muon(groups, 0.1, adamw_betas=(0.8, 0.9), adamw_eps=0.1), range(3))
    train(torch.optim.AdamW(theirs, 0.1, (0.8, 0.9), 0.1, weight_decay=0.1), range(3))
    assert_close(ours, theirs)


@pytest.mark.parametrize("kinds", [(Muon, torch.optim.Muon), (torch.optim.Muon, Muon)])
def test_checkpoints_load_both_ways(device, kinds):
    first = train(kinds[0](zeros(device=device), 0.1, momentum=0.9), range(2))
    second = resumed(first, kinds[1])
    assert_same(contents(second), contents(first))
    assert_near(*(parameters_of(train(x, range(2, 4))) for x in (first, second)))


def test_a_noisy_run_resumes_to_the_same_bits(device):
    weights = zeros([*SHAPES, (9,)], device, torch.bfloat16)
    first = train(Muon(weights, 0.1, stochastic_rounding=True, seed=3), range(2))
    second, third = resumed(first, Muon), copy.deepcopy(first)
    for other in (first, second, third):
        assert_same(contents(train(other, range(2, 4))), contents(first))
    exact = train(Muon(zeros([*SHAPES, (9,)], device), 0.1), range(4))
    assert_near(weights, parameters_of(exact), 0.06)


def test_master_weights_have_the_bits_of_an_f32_run(device):
    narrow = [torch.nn.Parameter(torch.randn(s, device=device).bfloat16()) for s in [*SHAPES, (9,)]]
    wide = [torch.nn.Parameter(p.detach().float()) for p in narrow]
    ours = Muon(narrow, 2e-5, master_weights=True, state_dtype=torch.float32)
    exact = Muon(wide, 2e-5)
    for step in range(3):
        give_gradients(ours, step)
        for p, other in zip(narrow, wide, strict=True):
            other.grad = p.grad.float()
        ours.step()
        exact.step()
    assert_same(ours.master_weights(), wide)


def test_a_scaler_is_undone_and_an_inf_skips_everything(device):
    shapes = [*SHAPES, (9,)]
    ours, plain = (Muon(zeros(shapes, device), 0.1, fused=fused) for fused in (True, False))
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    for step, poison in [(0, 0), (9, torch.inf), (1, 0)]:
        give_gradients(ours, step)
        for p in parameters_of(ours):
            p.grad = scaler.scale(p.grad)
        parameters_of(ours)[1].grad[0, 0] += poison
        scaler.step(ours)
        scaler.update()
        assert ours.step_was_skipped == bool(poison)
    assert_same(contents(ours), contents(train(plain, range(2))))


def test_a_step_waits_for_nothing_and_can_be_captured(gpu):
    rate = torch.tensor(0.1, device=gpu)
    ours, eager = (train(Muon(zeros([*SHAPES, (9,)], gpu), rate), [0]) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            rate.mul_(0.5)
            graph.replay()
            eager.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(contents(ours), contents(eager))


def test_launches_do_not_grow_with_the_number_of_matrices(device):
    counts = []
    for copies in (1, 6):
        optimizer, before = Muon(zeros(SHAPES * copies, device)), kiln.stats()["launches"]
        train(optimizer, [0])
        counts.append(kiln.stats()["launches"] - before)
    assert counts == [19, 19]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "argument 'lr' must be 0 or more"),
        ({"ns_steps": 100}, "argument 'ns_steps' must be from 0 to 99"),
        ({"ns_coefficients": (1, 2)}, "argument 'ns_coefficients' must be 3 numbers"),
        ({"adjust_lr_fn": "other"}, "argument 'adjust_lr_fn' must be None, 'original' or"),
        ({"adamw_betas": (0.9, 1)}, "argument 'adamw_betas' must lie in [0, 1)"),
        ({"use_muon": True}, "parameter 'bias' of its group has shape [4], which is no matrix"),
        ({"heads": 3}, "parameter 'weight' of its group has shape [4, 8], whose rows do not"),
    ],
)
def test_what_it_cannot_take_is_refused_by_name(options, message):
    with refused(message):
        Muon(torch.nn.Linear(8, 4).named_parameters(), **options)


@pytest.mark.parametrize("place", [0, 4])
def test_a_refused_step_changes_nothing(place):
    optimizer = train(Muon(zeros([*SHAPES, (9,)])), [0])
    before, spoilt = contents(optimizer), parameters_of(optimizer)[place]
    spoilt.grad = spoilt.grad.to_sparse()
    with pytest.raises(kiln.ArgumentError, match="sparse"):
        optimizer.step()
    assert_same(contents(optimizer), before)


def test_a_wrong_setting_of_adamw_stops_the_matrices_too():
    optimizer = train(Muon(zeros([*SHAPES, (9,)])), [0])
    before = contents(optimizer)
    optimizer.param_groups[0]["adamw_betas"] = (0.9, 1.5)
    with refused("argument 'beta2' must lie in [0, 1), but got 1.5"):
        optimizer.step()
    assert_same(contents(optimizer), before)


def test_another_optimizers_checkpoint_is_refused():
    with refused("has no 'momentum_buffer'"):
        resumed(train(AdamW(zeros()), [0]), Muon)


class SmallGpt(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = torch.nn.Embedding(24, 32), torch.nn.Embedding(16, 32)
        layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True, norm_first=True)
        self.blocks = torch.nn.ModuleList([layer, copy.deepcopy(layer)])
        self.head = torch.nn.Linear(32, 24)

    def forward(self, text):
        x = self.tokens(text[:, :-1]) + self.positions.weight
        mask = torch.nn.Transformer.generate_square_subsequent_mask(16, x.device)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return torch.nn.functional.cross_entropy(self.head(x).mT, text[:, 1:])


def test_a_small_gpt_follows_the_loss_curve_of_torchs(device):
    def curve(optimizers_for):
        model, losses = SmallGpt().to(device), []
        hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
        rest = [p for p in model.parameters() if all(p is not q for q in hidden)]
        optimizers = optimizers_for(hidden, rest)
        for _ in range(60):
            # Each text counts in steps of its own.
            text = (
                torch.randint(24, (16, 1)) + torch.randint(1, 4, (16, 1)) * torch.arange(17)
            ) % 24
            model.zero_grad()
            losses.append(model(text.to(device)))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            for optimizer in optimizers:
                optimizer.step()
        return torch.stack(losses).detach().view(6, 10).mean(1)

    ours = curve(lambda a, b: [Muon([{"params": a}, {"params": b, "use_muon": False}], 0.02)])
    theirs = curve(
        lambda a, b: [torch.optim.Muon(a, 0.02), torch.optim.AdamW(b, 0.02, weight_decay=0.1)]
    )
    assert theirs[-1] < theirs[0] / 3
    assert_close(ours, theirs, rtol=0.05, atol=0.02)


def test_two_ranks_share_the_matrices_and_keep_the_bits_of_one(tmp_path):
    alone = muon_ranks.run(muon_ranks.Model())
    first, second = results_of_two_ranks(muon_ranks, tmp_path)
    for results in (first, second):
        for way in ("one round", "several rounds", "everywhere"):
            assert_same(results[way], alone)
    assert first["owned"]
    assert second["owned"]
    assert sorted(first["owned"] + second["owned"]) == sorted(muon_ranks.SPLIT * muon_ranks.STEPS)
