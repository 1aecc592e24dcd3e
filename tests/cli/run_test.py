"""`kiln run` and `kiln bench` on arguments that the command line spells out."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.program import LION, SCALE, origin

KERNELS = """\
kernel copy<T: any>(x: T[*n], y: out T[*n]) { each i in n { y[i] = x[i] } }
kernel widen(x: f32[*n], y: out f64[*n]) { each i in n { y[i] = f64(x[i]) } }
"""
NO_DRIVER = {"KILN_LIBCUDA": "/nowhere/libcuda.so.1"}


def results(kiln, call, **options):
    kiln.write("scale.kiln", SCALE)
    kiln.write("kernels.kiln", KERNELS)
    kiln.run(f"{call} --output out.safetensors", **options)
    return load_file(kiln.folder / "out.safetensors")


def test_lion_takes_one_step(kiln, device):
    out = results(kiln, "lion p=f32[5]:1 g=[p]:1e-3 m=[p]:0 lr=1e-3", device=device)
    assert set(out) == {"p", "m"}
    np.testing.assert_array_equal(out["p"], np.full(5, 0.999, np.float32), strict=True)
    np.testing.assert_allclose(out["m"], 1e-5, rtol=1e-6)


def test_the_report_tells_a_compile_from_a_disk_hit(kiln):
    first, second = (kiln.text(f"run {LION} --device cpu") for _ in range(2))
    assert "lion; p has 1,000 elements in 1 tensor" in first
    assert re.search(r"binary +compiled in [\d.]+ .?s\n", first)
    assert re.search(r"binary +disk hit in [\d.]+ .?s\n", second)
    assert "20.0 kB moved" in second


def test_the_default_device_is_a_gpu_only_if_one_works(kiln, has_gpu):
    assert kiln.report(f"run {LION}")["device"] == ("cuda:0" if has_gpu else "cpu")
    assert kiln.report(f"run {LION}", env=NO_DRIVER)["device"] == "cpu"


def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(kiln):
    assert "/nowhere/libcuda" in kiln.refusal(f"run {LION} --device cuda", code=1, env=NO_DRIVER)


@pytest.mark.parametrize(
    "call",
    [
        "lion p=f32[769,33],[0],[],[7]x200,bf16[4099],f16[3] g=f32[p] m=[p] lr=1e-3",
        "adamw p=bf16[1000],[33,3] g=[p] m=f32[p] v=f32[p]:0..1 step=1,500 lr=f32[]:1e-3",
        "sgd p=f16[100] g=[p]:nan m=[p] momentum=0.9 nesterov=true lr=0.1",
    ],
    ids=["ragged list", "steps and a 0-d tensor", "nan"],
)
def test_check_agrees_with_the_interpreter(kiln, device, call):
    check = kiln.run(f"{call} --check", device=device)["check"]
    assert check["differing"] == 0
    assert check["elements"] == {"lion": 61_760, "adamw": 3297, "sgd": 200}[call.split()[0]]


@pytest.mark.usefixtures("needs_nvrtc")
def test_check_catches_a_device_that_computes_nothing(kiln):
    mock = kiln.binary.parents[1] / "tests/support/mock_cuda/libmock_cuda.so"
    if not mock.exists():
        pytest.skip(f"it needs the mock driver, {mock}")
    result = kiln.execute(
        "run sgd p=f32[3],[4]:1 g=[p]:1 lr=0.5 --device cuda --check --output out.safetensors",
        code=1,
        env={"KILN_LIBCUDA": str(mock)},
    )
    assert "7 of 7 elements differ" in result.stdout
    assert "element 0 of 'p.0' is 1.0, and 0.5 in the interpreter" in result.stderr
    assert not (kiln.folder / "out.safetensors").exists()


def test_a_list_takes_one_scalar_for_each_tensor(kiln):
    call = "adamw p=f32[1]x2:0 g=[p]:1 m=[p]:0 v=[p]:0 lr=1 weight_decay=0"
    out = results(kiln, f"{call} step=1,1000000")
    np.testing.assert_allclose(out["p.0"], -1, rtol=1e-6)
    np.testing.assert_allclose(out["p.1"], -0.1 / 0.001**0.5, rtol=1e-6)


def test_none_leaves_an_optional_tensor_out(kiln):
    out = results(kiln, "sgd p=f32[2]:1 g=[p]:2 lr=0.25 m=none")
    assert {name: tensor.tolist() for name, tensor in out.items()} == {"p": [0.5, 0.5]}


def test_omitted_outputs_are_inferred(kiln):
    out = results(kiln, "kernels.kiln:widen x=f32[2,3]:1.5")
    np.testing.assert_array_equal(out["y"], np.full((2, 3), 1.5), strict=True)
    out = results(kiln, "kernels.kiln:copy x=i8[2],u16[1,3]:7")
    np.testing.assert_array_equal(out["y.0"], np.full(2, 7, np.int8), strict=True)
    np.testing.assert_array_equal(out["y.1"], np.full((1, 3), 7, np.uint16), strict=True)


def test_random_data_depends_on_the_seed_and_on_nothing_else(kiln):
    call = "scale.kiln x=f32[1000]x2 by=1"
    first = results(kiln, call)
    again = results(kiln, f"{call} --seed 0", env={"KILN_NUM_THREADS": "1"})
    other = results(kiln, f"{call} --seed 1")
    np.testing.assert_array_equal(first["x.1"], again["x.1"])
    assert not np.intersect1d(first["x.0"], first["x.1"]).size
    assert not np.intersect1d(first["x.0"], other["x.0"]).size


@pytest.mark.parametrize(
    ("tensor", "low", "high"),
    [
        ("f32[9999]", -1, 1),
        ("f16[9999]:2..4", 2, 4),
        ("f64[9999]:-1e-3..0", -1e-3, 0),
        ("i32[9999]", 0, 99),
        ("i8[9999]:-128..128", -128, 127),
        ("u64[9999]:5..7", 5, 6),
        ("bool[9999]", 0, 1),
    ],
)
def test_random_data_covers_its_range_evenly(kiln, tensor, low, high):
    values = results(kiln, f"kernels.kiln:copy x={tensor}")["y"].astype(np.float64)
    assert low <= values.min() < low + (high - low) / 200
    assert high >= values.max() > high - (high - low) / 200
    assert values.mean() == pytest.approx((low + high) / 2, abs=(high - low) / 50)


def test_other_spellings_share_a_key(kiln):
    assert origin(kiln.run("lion p=bf16[4,2] g=f32[4,2] m=f16[4,2] lr=1")) == "compiled"
    for words in (
        ["p=torch.bfloat16[4, 2]", "g=float32[4,2]", "m=half[4,2]", "lr=+1.0"],
        ["lr=1E0", "m=np.float16[p]", "g=fp32[m]", "p=BF16[4,2]"],
    ):
        assert origin(kiln.run(["lion", *words])) == "disk"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("lino p=f32[4]", "did you mean 'lion'?"),
        ("lion f32[4]", "an argument is written NAME=VALUE, but got 'f32[4]'"),
        (f"{LION} weight_decy=1", "no parameter 'weight_decy'; did you mean 'weight_decay'?"),
        (f"{LION} lr=1", "argument 'lr' is given twice"),
        (f"{LION} beta1=high", "argument 'beta1' cannot be 'high': write a number"),
        (f"{LION} beta1=", "argument 'beta1' cannot be ''"),
        (f"{LION} beta1=0,9", "'beta1'"),
        (f"{LION} beta1=f32[2]", "argument 'beta1' must be a real scalar"),
        (f"{LION} --device tpu", "--device must be cpu, cuda or cuda:N, but got 'tpu'"),
        ("lion p=f32[4] g=[p] m=[p]", "'lr'"),
        ("lion p=f32[4] g=f32[5] m=[p] lr=1", "'g'"),
        ("lion p=i32[4] g=f32[p] m=[g] lr=1", "i32"),
        ("lion p=1 g=f32[4] m=[g] lr=1", "'p'"),
        ("lion p=float[4]", "the dtype 'float' is not"),
        ("lion p=[4]", "a dtype must come before the shape"),
        ("lion p=f32[4", "a shape needs both '[' and ']'"),
        ("lion p=f32[-4]", "'-4' is not a size"),
        ("lion p=f32[4]*3", "a count such as x12, not '*3'"),
        ("lion p=f32[4]x2000000", "a list has at most 1000000 tensors"),
        ("lion p=f32[4]:1..0", "with the lower end first"),
        ("lion p=u8[4]:256", "has dtype u8, which cannot be filled with 256"),
        ("lion p=i8[4]:0.5", "has dtype i8, which cannot be filled with 0.5"),
        ("lion p=f16[4]:1e5", "has dtype f16, which cannot be filled with 100000"),
        ("lion p=f32[g] g=[p]", "takes the shapes of 'p', which has none"),
        ("lion p=f32[4] g=[q]", "takes the shapes of 'q', which has none"),
        ("lion p=\x1b[2J", "'\\x1b[2J'"),
    ],
)
def test_a_wrong_call_is_explained_and_writes_nothing(kiln, call, message):
    refusal = kiln.refusal(f"run {call} --output out.safetensors", code=2, env=NO_DRIVER)
    assert message in refusal
    assert "\x1b" not in refusal
    assert not (kiln.folder / "out.safetensors").exists()


def test_tensors_that_the_machine_cannot_hold_are_refused(kiln):
    call = "lion p=f32[1000000,1000000,100] g=[p] m=[p] lr=1 --device cpu"
    assert "the tensors take 1.20 PB, but this machine has" in kiln.refusal(f"run {call}", code=1)


def test_a_kernel_file_that_is_wrong_or_missing_is_a_failure(kiln):
    kiln.write("wrong.kiln", SCALE.replace("* by", "* bye"))
    assert "wrong.kiln:3:" in kiln.refusal("run wrong.kiln x=f32[4]", code=1)
    assert "absent.kiln" in kiln.refusal("run absent.kiln x=f32[4]", code=1)


def test_bench_counts_each_pass_over_memory(kiln, device):
    report = kiln.report(f"bench lion p=bf16[300,100]x2 g=f32[p] m=[p] lr=1e-4 --device {device}")
    assert report["bytes_moved"] == 60_000 * (2 * 2 + 4 + 2 * 2)
    speed = report["bytes_moved"] / report["median_seconds"] / 1e9
    assert report["gb_per_second"] == pytest.approx(speed)
    assert 0.01 < report["copy_gb_per_second"] < 100_000
