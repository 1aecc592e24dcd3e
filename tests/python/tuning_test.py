import torch

import kiln

DOUBLE = """
kernel double_rows(x: inout f32[rows, columns]) {
  let WIDTH = tunable(64, 64, 128)
  grid row in rows, j in ceil_div(i32(columns), WIDTH) {
    let column = j * WIDTH + column_index(WIDTH)
    x[row, column] = x[row, column] * 2
  }
}
"""


def test_tuning_leaves_the_callers_tensors_as_they_were(device):
    whole = torch.randn(40, 301, device=device)
    before = whole.clone()
    view = whole[3::2, 1:]
    kernel = kiln.parse(DOUBLE)

    tuning = kernel.tune(view)
    assert torch.equal(whole, before)
    assert 0 < tuning["seconds"] <= tuning["default_seconds"]

    compiles = kiln.stats()["compiles"]
    kernel(view)
    assert torch.equal(view, 2 * before[3::2, 1:])
    assert kiln.stats()["compiles"] == compiles
