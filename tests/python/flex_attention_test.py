"""kiln.torch.flex_attention against dense attention in float64.

Each pair of functions is a kernel that takes seconds to compile, so the tests share a few.
"""

import math
import re
import weakref

import pytest
import torch
from dense_flex import assert_near, assert_same_with_gradients, check, dense, inputs, ours
from helpers import keys_loaded, refused, run_python
from support.program import NO_COMPILERS
from torch.nn.attention import flex_attention as torchs
from torch.testing import assert_close

import kiln
from kiln.torch import and_masks, create_block_mask, flex_attention, or_masks


def causal(b, h, i, j):
    return i >= j


def relative_bias(table, reach):
    return lambda s, b, h, i, j: s + table[h, (j - i).clamp(-reach, reach)]


def documents(ids, window):
    return and_masks(lambda b, h, i, j: ids[b, i] == ids[b, j], lambda b, h, i, j: i - j < window)


def model(device, length, batch=2, heads=4, reach=5, window=50):
    """The functions of most tests here, and the table that they learn."""
    table = torch.randn(heads, 2 * reach + 1, device=device, requires_grad=True)
    ids = torch.randint(3, (batch, length), device=device).sort().values
    return relative_bias(table, reach), documents(ids, window), table


def test_new_lengths_tensors_and_numbers_compile_nothing(device):
    loaded = []
    for length, batch, heads, reach, window in [
        (200, 2, 4, 5, 50),
        (129, 1, 2, 1, 0),
        (64, 3, 1, 40, -3),
        (333, 1, 3, 8, 1),
        (2, 2, 4, 2, 1000),
    ]:
        *functions, table = model(device, length, batch, heads, reach, window)
        check(*inputs(device, length, batch=batch, heads=heads), *functions, [table])
        loaded.append(keys_loaded())
    assert loaded == loaded[:1] * 5


def test_the_expanded_gradient_of_a_sum_takes_the_usual_kernel(device):
    q, k, v = inputs(device, 70, dtype=torch.bfloat16)
    o = flex_attention(q, k, v)
    usual = torch.autograd.grad(o, q, torch.ones_like(o), retain_graph=True)
    loaded = keys_loaded()
    assert_close(torch.autograd.grad(o.sum(), q), usual)
    assert keys_loaded() == loaded


def random_mask(seed, device, queries, keys):
    """Bands, remainders, ids in and out of order, and holes, which the seed turns on and off."""
    generator = torch.Generator().manual_seed(seed)

    def number(low, high):
        return torch.randint(low, high, (), generator=generator).item()

    length = max(queries, keys)
    ids = torch.randint(number(1, 6), (2, length), generator=generator).sort().values
    ids = ids[:, torch.randperm(length, generator=generator)] if seed % 4 == 0 else ids
    ids[:, number(0, length)] = number(0, 3)
    holes = torch.zeros(length, dtype=torch.bool)
    holes[number(0, length) :][: number(0, 200)] = True
    ids, holes = ids.to(device), holes.to(device)
    period, duty, shift = number(1, 400), number(0, 400), number(-300, 300)
    block, reach, lone = number(1, 150), number(0, 5), number(0, 4 * length)
    return or_masks(
        and_masks(
            lambda b, h, i, j: (i - j + shift * h) % period <= duty,
            lambda b, h, i, j: ((i - shift) // block - j // block).abs() <= reach,
            lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ~holes[-1 - j],
        ),
        lambda b, h, i, j: i * 3 + j == lone,
    )


@pytest.mark.parametrize("seed", range(24))
def test_no_range_hides_a_visible_key(seed, device):
    queries, keys = 40 + seed * 97 % 500, 30 + seed * 211 % 600
    q, k, v = inputs(device, queries, keys, torch.float16, heads=2, kv_heads=1)
    mask_mod = random_mask(seed, device, queries, keys)
    check(q, k, v, mask_mod=mask_mod)
    # In float16 the output could miss one key among hundreds, but this counts them.
    _, lse = ours(q * 0, k, v, mask_mod=mask_mod, return_lse=True)
    assert_close(lse.exp().round(), dense(q * 0, k, v, mask_mod=mask_mod)[1].exp().round().float())


def test_the_lse_has_a_gradient_and_is_minus_infinity_with_no_key(device):
    *functions, table = model(device, 70, window=-4)
    q, k, v = inputs(device, 70)
    o, aux = ours(q, k, v, *functions, return_aux=torchs.AuxRequest(lse=True))
    expected, lse = dense(q, k, v, *functions)
    assert aux.max_scores is None
    assert aux.lse[:, :, -1].eq(-math.inf).all()
    assert_near(aux.lse, lse, q.dtype)
    both = [x + y.clamp(min=-99)[..., None] for x, y in ((o, aux.lse), (expected, lse))]
    assert_same_with_gradients(*both, [q, k, v, table])
    assert ours(q, k, v, *functions, return_aux=torchs.AuxRequest())[1] == (None, None)


@pytest.mark.parametrize("scale", [0.7, -0.3, 0])
def test_any_scale(scale, device):
    check(*inputs(device, 33, 50), scale=scale)


def test_grouped_heads_one_batch_of_keys_and_the_layout_of_the_query(device):
    *functions, table = model(device, 40)
    q = torch.randn(2, 40, 4, 16, device=device, requires_grad=True)
    _, k, v = inputs(device, 40, batch=1, kv_heads=2)
    o = ours(q.transpose(1, 2), k, v, *functions, kernel_options={"BLOCK_M": 32})
    assert o.transpose(1, 2).is_contiguous()
    assert_same_with_gradients(o, dense(q.transpose(1, 2), k, v, *functions)[0], [q, k, v, table])


def test_a_score_may_be_nan_where_it_is_hidden_and_may_hide_keys_itself(device):
    slopes, gain = torch.rand(4, device=device), torch.tensor(0.7, device=device)
    leaves = [*inputs(device, 70), slopes.requires_grad_(), gain.requires_grad_()]

    def score_with(distance):
        def score_mod(s, b, h, i, j):
            return torch.where(j % 3 > 0, s * gain - slopes[h] * distance(i - j).log(), -math.inf)

        return score_mod

    o = ours(*leaves[:3], score_with(lambda x: x), shifted(-1))
    expected, _ = dense(*leaves[:3], score_with(lambda x: x.clamp(min=1)), shifted(-1))
    assert_same_with_gradients(o, expected, leaves)


def test_each_call_sees_what_its_functions_capture_now(device):
    q, k, v = inputs(device, 30)
    state = {"ids": torch.zeros(2, 30, dtype=torch.int64, device=device), "window": 9}
    score_mod, _, table = model(device, 30)

    def mask_mod(b, h, i, j):
        return documents(state["ids"], state["window"])(b, h, i, j)

    for window, count in ((9, 1), (4, 1), (4, 3), (9, 3)):
        state |= {"window": window, "ids": torch.randint_like(state["ids"], count)}
        check(q, k, v, score_mod, mask_mod, [table])
    # Nor does anything keep a captured tensor alive.
    gone = weakref.ref(state.pop("ids"))
    assert gone() is None


def test_no_queries_and_no_keys(device):
    check(*inputs(device, 0, 5))
    check(*inputs(device, 5, 0))


def test_a_bfloat16_table_learns_t5s_buckets_under_autocast(device):
    table = torch.randn(32, 4, device=device).bfloat16().requires_grad_()

    def t5(s, b, h, i, j):
        distance = (i - j).abs()
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()
        bucket = torch.where(distance < 8, distance, far.clamp(8, 15))
        return s + table[(j > i) * 16 + bucket, h]

    q, k, v = inputs(device, 150, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        o = flex_attention(q.float(), k, v.float(), t5)
    assert o.dtype == torch.bfloat16
    precise = table.detach().double().requires_grad_()
    (ours,) = torch.autograd.grad(o.float().square().sum(), table)
    table = precise
    expected, _ = dense(q, k, v, t5)
    assert_near(o, expected, torch.bfloat16)
    assert_near(ours, torch.autograd.grad(expected.square().sum(), precise)[0], torch.bfloat16)


def test_gradients_repeat_in_deterministic_mode(device):
    *functions, table = model(device, 500)
    q, k, v = inputs(device, 500)
    torch.use_deterministic_algorithms(True)
    try:
        outputs = [ours(q, k, v, *functions) for _ in range(4)]
        runs = [torch.autograd.grad(o.square().sum(), [q, k, v, table]) for o in outputs]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(runs[1:], runs[:1] * 3, atol=0, rtol=0)
    expected = torch.autograd.grad(dense(q, k, v, *functions)[0].square().sum(), table)
    assert_near(runs[0][3], expected[0], q.dtype)


def shifted(offset):
    return lambda b, h, i, j: i + offset >= j


def test_torchs_block_masks_hide_what_their_tables_leave_out(device):
    q, k, v = inputs(device, 100, 120)

    def agree(mask, mask_mod, q=q):
        o = flex_attention(q, k, v, block_mask=mask)
        assert_same_with_gradients(o, dense(q, k, v, mask_mod=mask_mod)[0], [q, k, v])

    whole = torchs.create_block_mask(shifted(20), None, None, 100, 120, device, BLOCK_SIZE=32)
    agree(whole, shifted(20))

    # Each row lists its own block, and past its count holds rubbish.
    own = torch.tensor([[0, 3], [1, -5], [2, 99], [3, 0]], dtype=torch.int32, device=device)
    diagonal = torchs.BlockMask.from_kv_blocks(
        torch.ones_like(own[:, 0]),
        own,
        BLOCK_SIZE=32,
        mask_mod=shifted(0),
        seq_lengths=(100, 120),
        compute_q_blocks=False,
    )
    agree(diagonal, lambda b, h, i, j: (i >= j) & (i // 32 == j // 32))
    own[1, 0] = 0
    agree(diagonal, lambda b, h, i, j: (i >= j) & (i // 32 - (i // 32 == 1).long() == j // 32))

    # A decoding step, from either kind of mask.
    for mask in (whole, create_block_mask(shifted(20), None, None, 100, 120, device, 32)):
        step = mask[:, :, 70 // 32]
        with refused("argument 'block_mask' is a slice, which has no function"):
            flex_attention(q[:, :, 70:71], k, v, block_mask=step)
        step.mask_mod, step.seq_lengths = shifted(90), (1, 120)
        agree(step, shifted(90), q[:, :, 70:71])


def test_a_block_mask_computes_nothing_until_torchs_tables_are_asked_for():
    calls = []
    mask = create_block_mask(lambda b, h, i, j: calls.append(1) or i >= j, 2, None, 300, 200, "cpu")
    assert isinstance(mask, torchs.BlockMask)
    assert (mask.to("cpu").shape, mask.BLOCK_SIZE, calls) == ((2, 1, 300, 200), (128, 128), [])
    theirs = torchs.create_block_mask(causal, 2, None, 300, 200, "cpu")
    assert_close(mask.as_tuple()[:-1], theirs.as_tuple()[:-1])
    assert (mask.sparsity(), str(mask)) == (theirs.sparsity(), str(theirs))
    assert mask._adjust(128, 128).shape == (2, 1, 128, 128)


def test_names_from_python_do_not_reach_the_kernel(device):
    *functions, table = model(device, 20)
    q, k, v = inputs(device, 20)
    check(q, k, v, *functions, [table])
    loaded = keys_loaded()
    functions[0].__name__ = functions[1].__name__ = 'naïve "}\n// kernel'
    check(q, k, v, *functions, [table])
    assert keys_loaded() == loaded


def test_wrong_calls():
    q, k, v = inputs("cpu", 8, 12, kv_heads=2)
    with refused("argument 'key' must be [batch, heads, length, dim], but has shape [2, 12, 16]"):
        flex_attention(q, k[0], v)
    with refused("'query' has 4 heads and 'key' 2; pass enable_gqa=True"):
        flex_attention(q, k, v)
    with refused("'query' has 3 heads, no multiple of the 2 of 'key'"):
        ours(q[:, :3], k, v)
    with refused("must all be float16, bfloat16 or float32, but are torch.float64"):
        ours(q.double(), k.double(), v.double())
    with pytest.raises(kiln.ArgumentError, match=r"flex_attention: .*'value'"):
        ours(q, k, v[:, :, :5])
    with refused("'score_mod' must be a function of (score, batch, head, query, key), but causal"):
        ours(q, k, v, causal)
    with refused("'mask_mod' must be a function of (batch, head, query, key), but got"):
        create_block_mask(torch.ones(8, 8), 1, 1, 8, 8)
    with refused("argument 'Q_LEN' must be at least 0, but got -8"):
        create_block_mask(causal, 1, 1, -8, 8)
    with refused("or_masks: argument 'mask_mods' must be a function"):
        or_masks([causal])
    with refused("argument 'block_mask' must be a BlockMask"):
        flex_attention(q, q, q, block_mask=causal)
    with refused("'block_mask' was made for 8 queries and 12 keys, but there are 8 and 8"):
        flex_attention(q, q, q, block_mask=create_block_mask(causal, 1, 1, 8, 12))
    with refused("'max_scores' of 'return_aux' is not supported"):
        ours(q, k, v, return_aux=torchs.AuxRequest(max_scores=True))
    with refused("pass 'return_lse' or 'return_aux', and not both"):
        ours(q, k, v, return_lse=True, return_aux=torchs.AuxRequest())
    with refused("argument 'scale' requires a gradient"):
        ours(q, k, v, scale=torch.ones((), requires_grad=True))
    with pytest.raises(
        kiln.CompileError, match=r"_test.py:\d+: .*a bool, but returned torch.int64"
    ):
        ours(q, k, v, mask_mod=lambda b, h, i, j: i - j)
    with pytest.raises(kiln.CompileError, match=r"_test.py:\d+: .*cannot be traced.*\n.*divmod"):
        ours(q, k, v, lambda s, b, h, i, j: s + divmod(i, 2)[0])
    tables = torch.zeros(27, 12).unbind()
    with pytest.raises(kiln.CompileError, match="floats counted twice, are more than 52"):
        ours(q, k, v, lambda s, b, h, i, j: s + sum(table[j] for table in tables))


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_torch_compile_takes_one_graph_and_the_same_kernel(backend, device):
    def layer(q, k, v, table, ids, reach, window):
        mask = create_block_mask(documents(ids, window), None, None, q.shape[2], k.shape[2])
        return flex_attention(q, k, v, relative_bias(table, reach), mask)

    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    cases = [(40, 5, 9), (57, 3, 20), (90, 7, 33)]
    for n, (length, reach, window) in enumerate(cases[: 1 if backend == "inductor" else None]):
        table = torch.randn(4, 2 * reach + 1, device=device, requires_grad=True)
        ids = torch.randint(2, (2, length), device=device)
        arguments = *inputs(device, length), table, ids, reach, window
        layer(*arguments).square().sum().backward()
        loaded = keys_loaded()
        # The second call has made the sizes and the numbers symbols.
        with torch.compiler.set_stance("fail_on_recompile" if n == 2 else "default"):
            assert_same_with_gradients(compiled(*arguments), layer(*arguments), arguments[:4])
        assert keys_loaded() == loaded


@pytest.mark.usefixtures("compiler")
def test_torch_compile_of_the_function_itself_with_torchs_block_mask(device):
    q, k, v = inputs(device, 100, 120)
    mask = torchs.create_block_mask(shifted(20), None, None, 100, 120, device, BLOCK_SIZE=32)
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    o, aux = compiled(q, k, v, block_mask=mask, return_aux=torchs.AuxRequest(lse=True))
    expected, lse = dense(q, k, v, mask_mod=shifted(20))
    assert_same_with_gradients(o, expected, [q, k, v])
    assert_near(aux.lse, lse, q.dtype)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s if i > j else -s,
        lambda s, b, h, i, j: s + torch.lgamma(s),
    ],
)
def test_errors_keep_their_line_under_torch_compile(score_mod):
    where = re.escape(f"{__file__}:{score_mod.__code__.co_firstlineno}: flex_attention: ")
    with pytest.raises(RuntimeError, match=where):
        torch.compile(flex_attention, backend="aot_eager")(*inputs("cpu", 8), score_mod)


def test_a_cuda_graph_replays_with_new_documents(gpu):
    q, k, v = inputs(gpu, 300)
    table = torch.randn(4, 11, device=gpu, requires_grad=True)
    ids = torch.zeros(2, 300, dtype=torch.int64, device=gpu)
    functions = relative_bias(table, 5), documents(ids, 50)

    def step():
        o = ours(q, k, v, *functions)
        return o.detach(), *torch.autograd.grad(o.square().sum(), [q, table])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    ids.copy_(torch.randint(4, ids.shape).sort().values)
    graph.replay()
    o, _ = dense(q, k, v, *functions)
    expected = o, *torch.autograd.grad(o.square().sum(), [q, table])
    for result, reference in zip(results, expected, strict=True):
        assert_near(result, reference, q.dtype)


TRAINING = """
    import os, kiln, kiln.torch, torch

    torch.manual_seed(0)
    device, window = os.environ["DEVICE"], int(os.environ["WINDOW"])
    x = torch.randn(1, 2, 2 * window, 16).to(device)
    slopes = torch.rand(2).to(device).requires_grad_()
    mask = kiln.torch.create_block_mask(lambda b, h, i, j: i - j < window, 1, 1, *[2 * window] * 2)
    o = kiln.torch.flex_attention(x, x, x, lambda s, b, h, i, j: s * slopes[h], mask)
    o.square().sum().backward()

    near = torch.ones(2 * window, 2 * window, device=device).triu(1 - window).bool()
    scaled = x * slopes[:, None, None]
    expected = torch.nn.functional.scaled_dot_product_attention(scaled, x, x, near)
    (gradient,) = torch.autograd.grad(expected.square().sum(), slopes)
    torch.testing.assert_close((o, slopes.grad), (expected, gradient), atol=1e-4, rtol=1e-4)
    print(kiln.stats()["compiles"])
"""


def test_a_recorded_run_trains_from_a_bundle_with_other_numbers(kiln, device):
    compiles = run_python(
        TRAINING, kiln.folder, DEVICE=device, WINDOW=8, KILN_RECORD="app.manifest"
    )
    assert int(compiles) == 2
    target = kiln.entries()[0]["key"]["target"]
    kiln.text(f"compile --manifest app.manifest --target {target} --exact -o app.kilnbundle")
    server = kiln.folder / "server"
    server.mkdir()
    bundle = (kiln.folder / "app.kilnbundle").rename(server / "moved")
    settings = {"DEVICE": device, "WINDOW": 21, "KILN_BUNDLES": bundle, **NO_COMPILERS}
    assert run_python(TRAINING, server, **settings) == "0"
