"""Any kernel on any framework's tensors."""

import copy
import fractions

import numpy as np
import pytest
import torch
from helpers import SCALE, Elsewhere, keys_loaded, refused, run_python

import kiln

FILL = """
kernel {name}(y: out i64[n], const size: i32 = 0, const flag: bool = false, count: i32 = 0) {{
  each i in n {{ y[i] = i64(size) + i64(flag) * 1000 + i64(count) }}
}}
"""


@pytest.fixture(scope="module")
def scale():
    return kiln.parse(SCALE)


@pytest.fixture
def fill(request):
    """Named after the test, so that no other has loaded its keys."""
    return kiln.parse(FILL.format(name=request.node.originalname))


def test_every_kind_of_real_scalar_shares_one_key(scale, device):
    x, y = torch.ones(4, device=device), torch.empty(4, device=device)
    scale(x, y, 1e-4)
    before = keys_loaded()
    halves = (np.float64(0.5), np.float32(0.5), np.float16(0.5), fractions.Fraction(1, 2))
    for by in (*halves, 0, np.uint8(3), np.array(0.25), torch.tensor(1.5), torch.tensor(7)):
        scale(x, y, by=by)
        assert y.tolist() == [float(by)] * 4
    assert keys_loaded() == before


def test_a_module_that_holds_a_kernel_can_be_copied(scale):
    module = torch.nn.Module()
    module.scale = scale
    assert copy.deepcopy(module).scale is copy.copy(scale) is scale


def test_a_0d_integer_for_a_constant_has_the_key_of_the_int(fill, device):
    y = torch.empty(2, dtype=torch.int64, device=device)
    before = keys_loaded()
    for size in (16, np.int64(16), np.array(16), torch.tensor(16), torch.tensor(16, device=device)):
        fill(y.zero_(), size)
        assert y.tolist() == [16, 16]
    assert keys_loaded() == before + 1


def test_bools_and_integers_are_told_apart(fill):
    y = np.zeros(1, np.int64)
    before = keys_loaded()
    for flag in (True, np.bool_(True), 1, torch.tensor(True)):
        fill(y, flag=flag)
        assert y[0] == 1000
    assert keys_loaded() == before + 1
    with refused("argument 'flag' must be a bool, or the integer 0 or 1, but got the integer 2"):
        fill(y, flag=2)
    with refused("argument 'size' must be an integer, but got the bool true"):
        fill(y, size=True)


def test_an_integer_is_never_wrapped(fill):
    y = np.zeros(1, np.int64)
    for count in (42, 1, 0, 16, 2**31 - 1, -(2**31)):
        fill(y, count=count)
        assert y[0] == count
    for count in (2**31, 2**63):
        with refused(f"argument 'count' is {count}, which is out of the range of i32"):
            fill(y, count=count)
    with refused("argument 'count' is an integer of more than 64 bits"):
        fill(y, count=2**64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "x"}, "'by' must be a real scalar, but got the str 'x'; pass a number or a 0-d"),
        ({"by": 1j}, "'by' must be a real scalar, but got the complex 1j"),
        ({"by": torch.ones(2)}, "'by' must be a real scalar, but got a tensor f32[2]"),
        ({"x": None}, "'x' is missing"),
        ({"x": {}}, "'x' must be a tensor, but got the dict {}"),
        ({"x": torch.ones(4, dtype=torch.complex64)}, "'x' is complex"),
        ({"x": torch.ones(4).to(torch.float8_e5m2fnuz)}, "'x' has a dtype that Kiln lacks"),
        ({"x": torch.ones(4, device="meta")}, "'x' cannot be read"),
        ({"x": torch.ones(4).to_sparse()}, "'x' is sparse, but must be dense"),
        ({"x": np.array(["a"] * 4)}, "'x' cannot be read"),
        ({"x": torch.ones(4, dtype=torch.complex64).conj().imag}, "'x' is a lazily negated view"),
        ({"x": torch.ones(4, requires_grad=True)}, "'x' requires a gradient"),
        ({"x": Elsewhere(Elsewhere.ROCM)}, "'x' is on an AMD GPU (ROCm)"),
        ({"x": Elsewhere(Elsewhere.METAL)}, "'x' is on an Apple GPU (MPS)"),
        ({"x": Elsewhere(Elsewhere.CUDA)}, "'y' is on cpu, but 'x' is on cuda:0"),
        (
            {"y": np.broadcast_to(np.float32(0), 4)},
            "'y' is written by the kernel, but is read-only",
        ),
        ({"x": [np.ones(4), Elsewhere(Elsewhere.ROCM)]}, "'x[1]' is on an AMD GPU"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(scale, arguments, message):
    y = torch.zeros(4)
    with refused(f"scale: argument {message}"):
        scale(**{"x": torch.ones(4), "y": y} | arguments)
    assert not y.any()


def test_frameworks_and_strides_mix_without_a_copy(scale):
    x, y = np.arange(6, dtype=np.float32).reshape(2, 3), torch.zeros(3, 4)
    scale(x[::-1], y[:, ::2].T)
    assert y.tolist() == [[6, 0, 0, 0], [8, 0, 2, 0], [10, 0, 4, 0]]


def test_a_list_is_one_launch(scale, device):
    xs = [torch.full((n % 7,), float(n), device=device) for n in range(100)]
    ys = tuple(torch.empty_like(x) for x in xs)
    before = kiln.stats()["launches"]
    scale(xs, ys)
    assert kiln.stats()["launches"] == before + 1
    assert torch.equal(torch.cat(ys), 2 * torch.cat(xs))


def test_autograd_notices_a_write(scale):
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.no_grad():
        scale(torch.ones(4), weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors_can_be_written(scale):
    with torch.inference_mode():
        y = torch.zeros(2)
        scale(torch.ones(2), y)
    assert y.tolist() == [2, 2]


def test_kernels_load_from_files_and_errors_have_their_types(tmp_path):
    (tmp_path / "two.kiln").write_text(SCALE + FILL.format(name="fill"))
    assert repr(kiln.load(tmp_path / "two.kiln", "scale")).startswith("<kernel scale<T: float>(x:")
    with refused("holds several kernels, so name one"):
        kiln.load(str(tmp_path / "two.kiln"))
    with refused("did you mean 'lion'?"):
        kiln.kernel("loin")
    with pytest.raises(kiln.CompileError, match="<text>:1:"):
        kiln.parse("kernel (")


def test_torch_without_the_exchange_api_takes_capsules(tmp_path, device):
    script = f"""
        import contextlib, torch, kiln, kiln.torch
        del torch.Tensor.__dlpack_c_exchange_api__
        p = torch.nn.Parameter(torch.ones(2, 3, device="{device}").T)
        p.grad = torch.ones_like(p)
        with torch.cuda.stream(torch.cuda.Stream()) if p.is_cuda else contextlib.nullcontext():
            if p.is_cuda:
                torch.cuda.synchronize()
                torch.cuda._sleep(50_000_000)
            p.grad.neg_()
            kiln.torch.Lion([p], lr=torch.tensor(0.25, device="{device}")).step()
            print(p.unique().tolist(), p._version)
    """
    assert run_python(script, tmp_path) == "[1.25] 1"


def test_a_launch_goes_on_the_current_stream(scale, gpu):
    x, y = torch.zeros(4, device=gpu), torch.zeros(4, device=gpu)
    scale(x, y)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        scale(x.fill_(3), y)
        assert y.tolist() == [6] * 4


def test_cupy_arrays_run_on_cupys_stream(scale, gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.arange(4, dtype="f4"), cupy.zeros(4, dtype="f4")
        scale(x, y, cupy.array(3, dtype="f4"))
        assert y.tolist() == [0, 3, 6, 9]
        with refused("the two have different current streams"):
            scale(x, torch.zeros(4, device=gpu))


def test_an_empty_list_checks_the_requirements_that_need_no_member():
    kernel = kiln.parse("""
        kernel k<T: float>(x: inout T[*n], by: f32 = 2, cap: f32?, own: each i32 = 0) {
          require n > 0 and T == f32 and own > 0, "needs a member"
          require by > 0 and (not present(cap) or by < cap), "'by' is {}", by
        }""")
    kernel([], own=[])
    kernel([], 3, 4)
    for arguments in ((-1,), (3, 2)):
        with refused(f"k: 'by' is {arguments[0]}"):
            kernel([], *arguments)
