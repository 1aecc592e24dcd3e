"""Division and square roots where a GPU takes its short path: no special value is near."""

import pytest
import torch

import kiln

BOTH = """
kernel both(a: f32[*n], b: f32[*n], quotient: out f32[*n], root: out f32[*n]) {
  each i in n { quotient[i], root[i] = a[i] / b[i], sqrt(a[i]) }
}
"""


def floats(exponents, mantissas):
    return ((exponents + 127) << 23 | mantissas).int().view(torch.float32)


def check(a, b):
    quotient, root = torch.empty_like(a), torch.empty_like(a)
    kiln.parse(BOTH)(a, b, quotient, root)
    # f64 has so many more bits that rounding twice changes nothing.
    for actual, exact in ((quotient, a.double() / b.double()), (root, a.double().sqrt())):
        torch.testing.assert_close(actual, exact.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("exponent", [0, 1])
def test_every_mantissa_is_rounded_to_nearest(exponent, device):
    every = floats(exponent, torch.arange(2**23, device=device))
    others = every[torch.randperm(2**23, device=device)]
    check(every, -others)
    # Quotients next to a tie, and the divisor whose inverse is the hardest to round.
    check((every.double() * (others.double() + 2.0 ** (exponent - 24))).float(), every)
    check(every, every[-1].expand_as(every).contiguous())


def test_every_pair_of_exponents_is_rounded_to_nearest(device):
    exponents = torch.arange(-127, 129, device=device)
    pairs = torch.cartesian_prod(exponents, exponents).repeat_interleave(16, 0)
    a, b = floats(pairs, torch.randint_like(pairs, 2**23)).T.contiguous()
    check(a, b)
