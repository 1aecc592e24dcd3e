"""Offsets, lengths, page tables and the hints beside them."""

import itertools

import pytest
import torch
from helpers import refused
from plain_attention import plain_attention, with_gradients

import kiln


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def unwritten(like):
    return torch.full_like(like, torch.nan)


def assert_refused(message, name, *arguments, **options):
    """Whose last positional argument is an output, which must stay as it was."""
    with refused(message):
        kiln.kernel(name)(*arguments, **options)
        torch.cuda.synchronize()
        kiln.check()
    assert arguments[-1].isnan().all()


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1), (torch.float32, 5)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_hint_changes_no_result_and_padding_gets_zeros(device, dtype, size, deterministic):
    q_ends, k_ends = [0, 100, 100, 101, 400, 528], [0, 128, 130, 130, 420, 500]
    q, d_o = torch.randn(2, 1, 2, 700, 64, device=device).to(dtype)
    k, v = torch.randn(2, 1, 1, 650, 64, device=device).to(dtype)
    q *= size * size

    def plain(q, k, v):
        o = torch.zeros_like(q)
        for (a, b), (c, d) in zip(*map(itertools.pairwise, (q_ends, k_ends)), strict=True):
            parts = q[:, :, a:b], k[:, :, c:d], v[:, :, c:d]
            o[:, :, a:b] = plain_attention(*parts, causal="bottom_right")
        return o

    truth = with_gradients(plain, q.double(), k.double(), v.double(), d_o=d_o)
    q[:, :, 528:] = d_o[:, :, 528:] = k[:, :, 500:] = v[:, :, 500:] = torch.nan
    packed = {"q_offsets": ints(q_ends, device), "k_offsets": ints(k_ends, device), "causal": True}
    for hint in (0, 100, 299, 2**31 - 1):
        o, *gradients = results = [unwritten(x) for x in (q, q, k, v)]
        lse = unwritten(q[..., 0].float())
        kiln.kernel("attention")(q, k, v, o, lse, max_q_len=hint, **packed)
        options = {"max_q_len": hint, "max_k_len": hint, "deterministic": deterministic}
        kiln.kernel("attention_backward")(q, k, v, o, lse, d_o, *gradients, **options, **packed)
        assert lse[..., 528:].isneginf().all()
        for actual, exact in zip(results, truth, strict=True):
            allowed = (2e-3 if dtype == torch.float16 else 5e-5) * exact.abs().max().item()
            torch.testing.assert_close(actual.double(), exact, rtol=0, atol=allowed)


@pytest.mark.parametrize("name", ["q_offsets", "k_offsets"])
@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ([100, 200, 400], "must start at 0, but starts at 100"),
        ([0, 300, 200], "falls from 300 to 200 at index 2"),
        ([0, -1, 400], "falls from 0 to -1 at index 1"),
        ([0, 100, 401], "has 401 at index 2, but there are 400"),
    ],
)
def test_wrong_offsets_are_refused_in_both_passes(device, name, ends, message):
    x = torch.zeros(1, 1, 400, 64, device=device).half()
    packed = dict.fromkeys(("q_offsets", "k_offsets"), ints([0, 100, 400], device))
    packed |= {name: ints(ends, device), "causal": True}
    message = f"argument '{name}' {message}"
    assert_refused(message, "attention", x, x, x, unwritten(x), **packed)
    outputs = [unwritten(x) for _ in range(3)]
    assert_refused(
        message, "attention_backward", x, x, x, x, x[..., 0].float(), x, *outputs, **packed
    )


def test_wrong_lengths_and_pages_in_use_are_refused(device):
    q, pool = torch.randn(2, 1, 1, 16, device=device), torch.randn(4, 1, 8, 16, device=device)
    tensors = (q, pool, pool, unwritten(q))
    for lengths, pages, message in [
        ([16, -1], [[0, 1], [2, 3]], "'k_lengths' has -1 at index 1, but a sequence holds from 0"),
        ([17, 16], [[0, 1], [2, 3]], "'k_lengths' has 17 at index 0, but a sequence holds from 0"),
        ([16, 9], [[0, 1], [2, 9]], "'pages' has 9 at [1, 1], but 'k' has 4 pages"),
        ([1, 16], [[-1, 1], [2, 3]], "'pages' has -1 at [0, 0]"),
    ]:
        tables = {"k_lengths": ints(lengths, device), "pages": ints(pages, device)}
        assert_refused(message, "attention", *tensors, **tables)
    cache, lengths = pool[:2], ints([9, 8], device)
    assert_refused("'k_lengths' has 9", "attention", q, cache, cache, tensors[3], k_lengths=lengths)

    tables = {"k_lengths": ints([8, 0], device), "pages": ints([[2, 9], [-1, -1]], device)}
    kiln.kernel("attention")(*tensors, **tables)
    torch.testing.assert_close(tensors[3][:1], plain_attention(q[:1], pool[2:3], pool[2:3]))
    assert not tensors[3][1].any()


def test_block_tables_that_do_not_fit_their_matrices_are_refused(device):
    x = torch.zeros(1, 1, 200, 16, device=device)
    tables = {"block_groups": ints([[[[0] * 12]]] * 2, device), "block_units": ints([0], device)}
    assert_refused(
        "'block_groups' covers at most 128", "attention", x, x, x, unwritten(x), **tables
    )
    a, b = x[:, :, :16], x[:, :, :32]
    for starts, record, message in [
        ([0, 2], [0, 0, 0, 0], "'starts' has 2 at [0, 1], which must lie from 0 to 1"),
        ([0, 1], [1, 0, 0, 0], "'blocks' has [1, 0, 0, 0] in row 0"),
        ([0, 1], [0, 0, 0, 2], "'blocks' has [0, 0, 0, 2] in row 0"),
    ]:
        tables = {"starts": ints([starts], device), "blocks": ints([record], device)}
        assert_refused(message, "sparse_dsd", a, b, unwritten(a), **tables)
