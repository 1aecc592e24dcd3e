"""What torch expects of an operator, for each one that Kiln defines, against plain torch in f64."""

import io

import pytest
import torch
import torch.nn.functional as F
from helpers import refused
from plain_attention import plain_attention, plain_softmax
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import kiln
from kiln.compat.flash_attn import flash_attn_varlen_func
from kiln.compat.sparse_attention import FixedSparsityConfig, MatMul, Softmax, SparseSelfAttention
from kiln.torch import attention, differentiable, scaled_dot_product_attention

SHAPE = (2, 2, 32, 16)
LIVE = torch.tensor([[[1, 0], [1, 1]], [[0, 1], [1, 0]]])
SEEN = LIVE.bool().repeat_interleave(16, 1).repeat_interleave(16, 2)
PAIR = """
kernel mix(q: f32[*n], k: f32[*n], v: f32[*n], y: out f32[*n]) {
  each i in n { y[i] = q[i] * k[i] * v[i] }
}
kernel back(q: f32[*n], k: f32[*n], v: f32[*n], grad_y: f32[*n],
            grad_q: out f32[*n], grad_k: out f32[*n], grad_v: out f32[*n]) {
  each i in n {
    grad_q[i] = grad_y[i] * k[i] * v[i]
    grad_k[i] = grad_y[i] * q[i] * v[i]
    grad_v[i] = grad_y[i] * q[i] * k[i]
  }
}"""


def bias_from(k):
    return k[:1, :, :, 0].unsqueeze(2)


def pair_of(name):
    """A function of q, k and v, and the same in plain torch."""
    if name == "sdpa":
        return (
            lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True),
            lambda q, k, v: plain_attention(q, k, v, causal="top_left"),
        )
    if name == "bias":
        return (
            lambda q, k, v: attention(q, k, v, bias=bias_from(v)),
            lambda q, k, v: plain_attention(q, k, v, bias=bias_from(v)),
        )
    if name == "differentiable":
        ours = differentiable(kiln.parse(PAIR, "mix"), kiln.parse(PAIR, "back"))
        return lambda q, k, v: ours(q, k, v), lambda q, k, v: q * k * v
    if name == "module":
        module = SparseSelfAttention(FixedSparsityConfig(2), max_seq_length=32)
        module.master_layout.copy_(LIVE)
        return (
            lambda q, k, v: module(q, k, v),
            lambda q, k, v: plain_attention(q, k, v, mask=SEEN.to(q.device)),
        )
    scores, mix = MatMul(LIVE, 16, "sdd", trans_b=True), MatMul(LIVE, 16, "dsd")
    softmax = Softmax(LIVE, 16)

    def plain(q, k, v):
        dense = q @ k.mT / 4 + bias_from(v)
        return plain_softmax(dense.masked_fill(~SEEN.to(q.device), -torch.inf)) @ v

    return lambda q, k, v: mix(softmax(scores(q, k), 0.25, bias_from(v)), v), plain


@pytest.fixture(params=["sdpa", "bias", "differentiable", "module", "blocks"])
def agrees(request, device):
    """Checks that `use(function, q, k, v)` gives what it gives for the plain function."""
    ours, plain = pair_of(request.param)
    tensors = [torch.randn(SHAPE, device=device) for _ in range(3)]

    def check(use, of_plain=None):
        actual = use(ours, *(x.clone() for x in tensors))
        truth = (of_plain or use)(plain, *(x.double() for x in tensors))
        torch.testing.assert_close(actual, truth, check_dtype=False, rtol=1e-4, atol=1e-4)

    return check


def leaves(*tensors):
    return [x.requires_grad_() for x in tensors]


def three(x):
    return torch.stack([x, x.flip(2), x * x / 2]).detach()


def test_batched_gradients(agrees):
    def use(function, *tensors):
        o = function(*leaves(*tensors))
        batched = torch.autograd.grad(
            o, tensors, three(tensors[0]), retain_graph=True, is_grads_batched=True
        )
        mapped = torch.vmap(lambda d_o: torch.autograd.grad(o, tensors, d_o))(three(tensors[1]))
        return batched, mapped

    agrees(use)


def test_vmap_over_any_input_and_axis(agrees):
    def use(function, q, k, v):
        keys = three(k).movedim(0, 2).requires_grad_()
        o = torch.vmap(function, in_dims=(None, 2, None))(q, keys, v)
        nested = torch.vmap(torch.vmap(function, (0, None, None)), (None, None, 0))
        return o, torch.autograd.grad(o.square().sum(), keys), nested(three(q), k, three(v))

    agrees(use)


def test_the_gradients_of_torch_func(agrees):
    def use(function, q, k, v):
        gradient = torch.func.grad(lambda *x: function(*x).square().sum(), argnums=(0, 1, 2))
        o, pull_back = torch.func.vjp(function, q, k, v)
        jacobian = torch.func.jacrev(lambda k: function(q, k, v).sum((2, 3)))(k)
        return o, pull_back(q), jacobian, torch.vmap(gradient, (0, None, 0))(three(q), k, three(v))

    agrees(use)


def test_autograd_follows_what_torch_func_passes_through(agrees):
    def use(function, q, k, v):
        inner = torch.func.grad(lambda w: (w * function(q, k, v)).sum())
        leaves(q, k, v)
        return torch.autograd.grad(inner(torch.ones_like(q)).square().sum(), (q, k, v))

    agrees(use)


def test_subclasses_beside_a_plain_query(agrees):
    class Marked(torch.Tensor):
        pass

    def use(function, q, k, v):
        o = function(*leaves(q, TwoTensor(k, k / 2), TwoTensor(v, v / 2)))
        (dq,) = torch.autograd.grad(o, q, o.detach())
        marked = function(q, k.as_subclass(Marked), v)
        assert type(marked) is Marked
        return o.a, o.b, dq.a, dq.b, marked.as_subclass(torch.Tensor)

    def in_parts(function, q, k, v):
        outputs = [function(*leaves(q), k / n, v / n) for n in (1, 2)]
        return *outputs, *(torch.autograd.grad(o, q, o.detach())[0] for o in outputs), outputs[0]

    agrees(use, in_parts)


def test_lazy_zeros_and_signs(agrees):
    def use(function, q, k, v):
        leaves(q, k, v)
        zeros = torch.autograd.grad(function(q, k, v).sgn().sum(), (q, k, v))
        o = function(q._neg_view(), k, v._neg_view())
        negated = torch.autograd.grad(function(q, k, v), (q, k, v), k.detach()._neg_view())
        nothing = torch._efficientzerotensor(SHAPE, dtype=k.dtype, device=k.device)
        results = *zeros, o, *negated, function(q, nothing, v)
        return [x.clone() for x in results]

    agrees(use)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


TRACERS = {
    "make_fx": lambda f, example: make_fx(f)(*example),
    "pre_dispatch": lambda f, example: make_fx(f, pre_dispatch=True)(*example),
    "functionalize": lambda f, example: torch.func.functionalize(f),
    "jit": lambda f, example: torch.jit.trace(f, example),
    "export": lambda f, example: saved_and_loaded(torch.export.export(Calling(f), example)),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*is deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_call(tracer, agrees):
    def trained(function, *tensors):
        o = function(*leaves(*tensors))
        return o, torch.autograd.grad(o.square().sum(), tensors)

    def use(function, *tensors):
        return trained(TRACERS[tracer](function, tuple(map(torch.randn_like, tensors))), *tensors)

    agrees(use, trained)


def test_meta_tensors_give_shapes(agrees):
    def use(function, *tensors):
        tensors = leaves(*(x.to("meta") for x in tensors))
        o = function(*tensors)
        return [torch.tensor(x.shape) for x in (o, *torch.autograd.grad(o.sum(), tensors))]

    agrees(use)


def test_symbolic_tracing_and_a_trace_under_autocast():
    q, k, v = torch.randn(3, *SHAPE)
    ours, plain = pair_of("sdpa")
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(q, k, v), plain(q, k, v))
    graph = make_fx(ours)(q, k, v)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(graph(q, k, v.bfloat16()), ours(q, k, v))


def test_vmap_follows_its_randomness_option():
    q = torch.randn(SHAPE).expand(2, *SHAPE)

    def dropped(q):
        return scaled_dot_product_attention(q, q, q, dropout_p=0.5)

    assert torch.equal(*torch.vmap(dropped, randomness="same")(q))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(q))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(q)
    o = dropped(q.requires_grad_()[0])
    d_o = three(o)
    (batched,) = torch.autograd.grad(o, q, d_o, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(batched[2], torch.autograd.grad(o, q, d_o[2])[0])


def test_flops_are_counted_as_torch_counts_its_own():
    from torch.utils.flop_counter import sdpa_backward_flop_count, sdpa_flop_count

    def counted(function, *tensors):
        with FlopCounterMode(display=False) as counter:
            function(*leaves(*tensors)).sum().backward()
        return counter.get_total_flops()

    def torchs(*shapes):
        return sdpa_flop_count(*shapes) + sdpa_backward_flop_count(shapes[0], *shapes)

    q, k, v = (torch.randn(SHAPE) for _ in range(3))
    assert counted(pair_of("sdpa")[0], q, k, v) == torchs(SHAPE, SHAPE, SHAPE)
    blocks, dense = (counted(function, q, k, v) for function in pair_of("blocks"))
    assert blocks == dense * LIVE.sum() // LIVE.numel()
    ends = torch.tensor([0, 12, 32], dtype=torch.int32)
    packed = counted(
        lambda x: flash_attn_varlen_func(x, x, x, ends, ends, 20, 20, causal=True),
        torch.randn(32, 2, 16),
    )
    assert packed == sum(torchs(*[(1, 2, n, 16)] * 3) for n in (12, 20))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_attend_within_each_sequence(layout, device):
    parts = [
        leaves(*(torch.randn(n, 2, 16, device=device) for n in lengths))
        for lengths in ((3, 20, 9), (7, 20, 4), (7, 20, 4))
    ]
    q, k, v = (torch.nested.as_nested_tensor(x, layout=layout).transpose(1, 2) for x in parts)
    o = scaled_dot_product_attention(q, k, v, is_causal=True)
    truth = [
        F.scaled_dot_product_attention(*(x.double().transpose(0, 1) for x in one), is_causal=True)
        for one in zip(*parts, strict=True)
    ]
    inputs = [x for sequences in parts for x in sequences]
    results = [
        (*outputs, *torch.autograd.grad(sum(x.square().sum() for x in outputs), inputs))
        for outputs in ((o + q - q).unbind(), truth)
    ]
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)
    with refused("the sequences of 'key' and 'value' differ in length"):
        scaled_dot_product_attention(q, k, q)
    with refused("argument 'key' must be nested, as another one is"):
        scaled_dot_product_attention(q, torch.ones(SHAPE), v)
    with refused("nested tensors take no 'attn_mask'"):
        scaled_dot_product_attention(q, k, v, torch.ones(1, 1))
    with refused("argument 'q' is a nested tensor"):
        attention(q, k, v)


def test_the_operator_keeps_the_schema_that_programs_exported_with_0_1_hold():
    schema = torch.ops.kiln.attention.default._schema
    assert " ".join(argument.name for argument in schema.arguments) == (
        "q k v heads_last bias mask slopes q_offsets k_offsets seed block_groups block_units scale "
        "softcap dropout window_left window_right max_q_len max_k_len causal top_left deterministic"
    )
