"""Members of many chunks, which a GPU's blocks take in turn, and tiles that are fetched ahead."""

import pytest
import torch
from torch.testing import assert_close

import kiln

SIZES = [0, 1, 2047, 2048, 2049, 4096, 6145, 8191, 8192, 8193, 3 * 8192 + 4100, 2_200_000]

TOTALS = """
kernel totals<T: float>(x: T[*n], results: each out f64[4], is_on: bool[]) {
  each i in n {
    var square = f32(0)
    if is_on[] { square = f32(x[i]) * f32(x[i]) }
    reduce squares = sum(square)
    reduce largest = max(f32(x[i]))
    reduce positives = sum(COUNT(x[i] > 0))
    reduce has_large = any(x[i] > 3)
  }
  results[0], results[1] = f64(squares), f64(largest)
  results[2], results[3] = f64(positives), f64(has_large)
}"""
DECODE = """
kernel decode(codes: u8[*n], y: out f32[*n], tops: each out f32[blocks], book: f32[size]) {
  each i, block in n by 256 {
    let plain = book[codes[i]]
    let at = i64(codes[i] >> 1) * 3 - 7
    let top = block_max(plain)
    tops[block] = top
    y[i] = plain - top + book[at]
  }
}"""
RESIDUAL = """
kernel residual<T: bf16 | f32>(a: bf16[m, k], b: bf16[k, n], r: T[m, n], c: out f32[m, n],
                               kept: i32) {
  grid i in ceil_div(m, 128), j in ceil_div(n, 128) {
    let rows, columns = i * 128 + row_index(128), j * 128 + column_index(128)
    var sum = f32(0)
    for step in 0..ceil_div(i32(k), 64) {
      sum += dot(a[rows, step * 64 + column_index(64)], b[step * 64 + row_index(64), columns])
    }
    c[rows, columns] = sum + f32(r[rows, columns where rows < kept])
  }
}"""


def members_of(make, device):
    """The last is unaligned."""
    return [make(size).to(device) for size in SIZES] + [make(20_001).to(device)[1:]]


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, "i32"), (torch.float32, "i64")])
def test_totals_are_right_and_have_the_bits_of_the_cpu(device, dtype, count):
    kernel = kiln.parse(TOTALS.replace("COUNT", count))
    members = members_of(lambda size: torch.randn(size).to(dtype), device)

    def totals(x):
        results = [x[0].new_empty(4, dtype=torch.float64) for _ in x]
        kernel(x, results, torch.tensor(True, device=x[0].device))
        return results[-1].tolist()

    whole = torch.cat(members).double().cpu()
    exact = [whole.square().sum(), whole.max(), (whole > 0).sum(), (whole > 3).any()]
    ours = totals(members)
    assert ours[0] == pytest.approx(float(exact[0]), rel=1e-6)
    assert ours[1:] == [float(x) for x in exact[1:]]
    assert ours == totals([x.cpu() for x in members])


def test_a_code_book_may_be_strided_and_reads_as_0_past_its_ends(device):
    codes = members_of(lambda size: torch.randint(256, (size,), dtype=torch.uint8), device)
    book = torch.randn(200, 3, device=device)[:, 1]
    y = [torch.empty(len(x), device=device) for x in codes]
    tops = [torch.empty(-(-len(x) // 256), device=device) for x in codes]
    kiln.parse(DECODE)(codes, y, tops, book)

    padded = torch.nn.functional.pad(book, (7, 200))
    for own, values, top in list(zip(codes, y, tops, strict=True))[1:]:
        plain = padded[own.long() + 7]
        blocks = torch.nn.functional.pad(plain, (0, -len(own) % 256), value=-torch.inf)
        assert torch.equal(top, blocks.view(-1, 256).amax(1))
        spread = top.repeat_interleave(256)[: len(own)]
        assert torch.equal(values, plain - spread + padded[own.long() // 2 * 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_residual_is_added_where_its_mask_holds(device, dtype):
    m, n, k, kept = 2200, 1160, 72, 2000
    a, b = (torch.randn(shape, device=device).bfloat16() for shape in [(m, k), (k, n)])
    r, c = torch.randn(m, n, device=device).to(dtype), torch.empty(m, n, device=device)
    r[kept:] = torch.nan
    kiln.parse(RESIDUAL)(a, b, r, c, kept)
    assert_close(c.double(), a.double() @ b.double() + r.double().nan_to_num(), rtol=0, atol=1e-3)
