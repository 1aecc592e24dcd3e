"""On the CPU a tensor may lie at any address, as the weights of a mapped checkpoint do."""

import numpy as np
import pytest
import torch
from helpers import SCALE, refused, run_python

import kiln


def shifted(values, by):
    """A copy that starts `by` bytes past a cache line."""
    values = np.asarray(values)
    memory = np.zeros(values.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + by
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_elements_and_scalars_are_read_and_written_at_any_address(dtype):
    scale, x = kiln.parse(SCALE), normal(37, 61, dtype=np.float16).astype(dtype)
    for by in (1, 2, 3, 63):
        for view in (np.asarray, lambda array: array[::-1, ::2]):
            y = shifted(np.zeros_like(x), 64 - by)
            scale(view(shifted(x, by)), view(y), shifted(np.float64(4), by))
            expected = np.zeros_like(x)
            view(expected)[...] = 4 * view(x)
            np.testing.assert_array_equal(y, expected)


def test_tiles_are_read_and_written_at_any_address():
    a, b = normal(70, 48), normal(48, 40)
    c = shifted(np.zeros((70, 40), np.float32), 3)
    kiln.kernel("matmul")(shifted(a, 1), shifted(b, 2), c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, atol=1e-4)


def test_the_interpreter_takes_any_address(tmp_path):
    script = """
        import kiln, numpy as np
        from helpers import SCALE
        x, y = np.zeros(17, np.uint8)[1:].view(np.float32).reshape(2, 2)
        x[:] = 1, 2
        kiln.parse(SCALE)(x, y, x[1, ...])
        print(y.tolist())
    """
    assert run_python(script, tmp_path, KILN_INTERPRET=1) == "[2.0, 4.0]"


def test_elements_that_share_one_byte_overlap():
    memory, scale = np.zeros(16, np.uint8), kiln.parse(SCALE)
    scale(memory[1:5].view(np.float32), memory[5:9].view(np.float32))
    with refused("argument 'y' is written, but overlaps 'x'"):
        scale(memory[1:5].view(np.float32), memory[4:8].view(np.float32))


def test_a_mapped_checkpoint_trains_and_its_file_is_left_alone(tmp_path):
    import kiln.torch

    start, file = normal(1000), tmp_path / "weights"
    file.write_bytes(b"odd" + start.tobytes())
    mapped = torch.from_file(str(file), shared=False, size=4003, dtype=torch.uint8)
    ours = torch.frombuffer(mapped.numpy(), dtype=torch.float32, offset=3)
    theirs = torch.tensor(start)
    assert ours.data_ptr() % 4 == 3
    for weight, optimizer in ((ours, kiln.torch.AdamW), (theirs, torch.optim.AdamW)):
        weight.grad = torch.tensor(start).cos()
        optimizer([weight], lr=0.1).step()
    torch.testing.assert_close(ours, theirs)
    assert file.read_bytes()[3:] == start.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_no_atomic_addition_is_lost_at_an_odd_address(dtype):
    count = kiln.parse("""kernel count<T: f32 | i64>(totals: inout T[32]) {
        grid p in 20000 { atomic_add(totals[column_index(32)], T(1)) } }""")
    totals = shifted(np.zeros(32, dtype), 3)
    count(totals)
    assert totals.tolist() == [20000] * 32
