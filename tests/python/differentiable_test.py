import numpy as np
import pytest
import torch
from helpers import refused
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kiln
from kiln.torch import differentiable

PAIR = """
kernel gate<T: float>(x: T[*n], w: T[*n], y: out T[*n], gain: f64 = 1) {
  each i in n { y[i] = T(gain) * x[i] * x[i] * w[i] }
}
kernel gate_backward<T: float>(
    x: T[*n], w: T[*n], grad_y: T[*n], grad_x: out T[*n], gain: f64 = 1) {
  each i in n { grad_x[i] = T(2 * gain) * x[i] * w[i] * grad_y[i] }
}
"""


@pytest.fixture(scope="module")
def gate():
    return differentiable(kiln.parse(PAIR, "gate"), kiln.parse(PAIR, "gate_backward"))


def test_a_pair_has_the_gradient_of_finite_differences(gate, device):
    x, w = torch.randn(2, 3, 4, dtype=torch.float64, device=device)
    torch.testing.assert_close(gate(x, w), x * x * w)
    assert torch.autograd.gradcheck(lambda x: gate(x, w, gain=np.float32(3)), x.requires_grad_())
    assert torch.autograd.gradcheck(lambda x: gate(x, w), x)


def test_backward_gets_the_default_that_forward_used():
    forward = kiln.parse(PAIR.replace("gain: f64 = 1", "gain: f64 = 3"), "gate")
    x, w = torch.ones(1, dtype=torch.float64, requires_grad=True), torch.ones(1).double()
    differentiable(forward, kiln.parse(PAIR, "gate_backward"))(x, w).backward()
    assert x.grad.item() == 6


def test_a_pair_traces_with_no_graph_break(gate, device):
    compiled = torch.compile(lambda x, w: gate(x, w, 3.0), backend="aot_eager", fullgraph=True)
    for size in (5, 7):
        x, w = torch.randn(2, size, dtype=torch.float64, device=device)
        (gradient,) = torch.autograd.grad(compiled(x.requires_grad_(), w), x, torch.ones_like(w))
        torch.testing.assert_close(gradient, 6 * x * w)


def test_an_operator_is_named_after_the_text_of_its_pair(gate):
    def operator_of(function):
        x = torch.ones(2)
        nodes = make_fx(function)(x, x).graph.nodes
        return next(node.target.name() for node in nodes if node.op == "call_function")

    def pair(backward):
        return differentiable(kiln.parse(PAIR, "gate"), kiln.parse(backward, "gate_backward"))

    assert pair(PAIR) is gate
    # Exported programs hold this name.
    assert operator_of(gate) == "kiln::gate_e77b0936a2999dec"
    assert operator_of(pair(PAIR.replace("2 * gain", "gain + gain"))) != operator_of(gate)


def test_the_name_of_an_operator_does_not_follow_the_private_modules_that_it_imports():
    pair = (kiln.parse("import _rules\n" + PAIR, name) for name in ("gate", "gate_backward"))
    graph = make_fx(differentiable(*pair))(torch.ones(2), torch.ones(2)).graph
    # As release 0.1 names it.
    assert "gate_d29249df2ff70884" in str(graph)


def test_a_gradient_that_backward_lacks_is_an_error(gate):
    y = gate(torch.ones(2), torch.ones(2, requires_grad=True))
    with refused("argument 'w' requires a gradient, but gate_backward writes no 'grad_w'"):
        y.sum().backward()


def test_wrong_calls_and_wrong_pairs_are_named(gate):
    x = torch.ones(2)
    with refused("gate: argument 'w' is missing"):
        gate(x)
    with refused("gate: argument 'gain' must be a real scalar, but got the str 'x'"):
        gate(x, x, "x")
    with refused("gate: argument 'w' must have the shape of 'x'"):
        gate(x, torch.ones(3))
    with refused("can write only grad_w, grad_x, but has a parameter 'y'"):
        differentiable(kiln.parse(PAIR, "gate"), kiln.parse(PAIR, "gate"))
    with refused("lion: 'p' is `inout`"):
        differentiable(kiln.kernel("lion"), kiln.parse(PAIR, "gate"))


def test_backward_needs_only_the_gradients_of_the_outputs_in_use():
    text = """
    kernel powers(x: f32[n], square: out f32[n], cube: out f32[n], slope: out f32[n],
                  const is_short: bool = n <= 8) {
      each i in n { square[i], cube[i], slope[i] = x[i] * x[i], x[i] * x[i] * x[i], 2 * x[i] }
    }
    kernel back(square: f32[n], slope: f32[n], grad_square: f32[n], grad_cube: f32[n],
                grad_x: out f32[n]) {
      each i in n { grad_x[i] = slope[i] * grad_square[i] + 3 * square[i] * grad_cube[i] }
    }"""
    powers = differentiable(kiln.parse(text, "powers"), kiln.parse(text, "back"))
    x = torch.tensor([1.0, 5.0], requires_grad=True)

    def total_square(x):
        return powers(x)[0].sum()

    for loss in (total_square, torch.compile(total_square, backend="aot_eager", fullgraph=True)):
        assert torch.autograd.grad(loss(x), x)[0].tolist() == [2, 10]
    with refused("powers: output 'slope' has a gradient, but back reads no 'grad_slope'"):
        powers(x)[2].sum().backward()


def test_forward_mode_and_second_derivatives_are_refused(gate):
    x = torch.ones(3)
    with pytest.raises(kiln.Error, match="gate: it has no forward-mode derivative"):
        torch.func.jvp(gate, (x, x), (x, x))
    first = torch.func.grad(lambda y: gate(y, x).sum())
    with pytest.raises(kiln.Error, match="gate: its gradients have no gradient of their own"):
        torch.func.grad(lambda y: first(y).sum())(x)
    assert torch.func.jvp(lambda y: y * gate(x, x), (x,), (x,))[1].equal(x)
    assert torch.func.grad(lambda y: y @ gate(x, x))(x).equal(gate(x, x))


def test_they_are_refused_outside_torch_func_too(gate):
    x = torch.ones(3, requires_grad=True)
    with forward_ad.dual_level(), pytest.raises(kiln.Error, match="no forward-mode derivative"):
        gate(forward_ad.make_dual(torch.ones(3), torch.ones(3)), torch.ones(3))
    (first,) = torch.autograd.grad(gate(x, torch.ones(3)).sum(), x, create_graph=True)
    with pytest.raises(kiln.Error, match="gate: its gradients have no gradient of their own"):
        first.sum().backward()


def test_lazy_signs_and_zeros_are_seen_in_either_pass(gate, device):
    x, w, d_y = torch.randn(3, 5, device=device)
    x.requires_grad_()
    torch.testing.assert_close(gate(x, w._neg_view()), -x * x * w)
    zeros = torch._efficientzerotensor(5, device=device)
    for given, value in ((d_y._neg_view(), -d_y), (zeros, 0)):
        (d_x,) = torch.autograd.grad(gate(x, w), x, given)
        torch.testing.assert_close(d_x, 2 * x * w * value)


def test_backward_refuses_an_input_that_has_changed_since_forward(gate):
    w = torch.ones(2)
    y = gate(torch.ones(2, requires_grad=True), w)
    w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_mode_that_begins_after_forward_sees_the_backward_operator(gate):
    x = torch.ones(2, requires_grad=True)
    y = gate(x, torch.ones(2))
    graph = make_fx(lambda d_y: torch.autograd.grad(y, x, d_y)[0])(torch.ones(2))
    assert graph(torch.tensor([3.0, 5.0])).tolist() == [6, 10]
