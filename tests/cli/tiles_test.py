"""Tiled kernels from the command line."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.manual import blocks

TOLERANCES = {"bf16": 1 / 64, "f16": 1 / 512, "f32": 1 / 16384}


def random_inputs(shape):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name in "qkv"}


def causal_attention(q, k, v, penalty=lambda distance: 0):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    distance = np.subtract.outer(np.arange(q.shape[2]), np.arange(k.shape[2]))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) - penalty(abs(distance))
    weights = np.exp(np.where(distance >= 0, scores, -np.inf))
    return weights / weights.sum(axis=3, keepdims=True) @ v


def output_of(kiln, kernel, inputs, device, options="causal=true"):
    save_file(inputs, kiln.folder / "in.safetensors")
    call = f"{kernel} {options} --inputs in.safetensors --output out.safetensors"
    kiln.run(call, device=device)
    return load_file(kiln.folder / "out.safetensors")["o"]


@pytest.fixture
def documents(kiln):
    """The manual's attention with a score and a mask of its own."""
    ((_, text),) = blocks("attention", "kiln")
    kiln.write("documents.kiln", text)
    return "documents.kiln"


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_check_allows_tiles_the_tolerance_of_their_dtype(kiln, device, dtype):
    call = f"attention q={dtype}[1,2,70,32] k=[q] v=[q] lse=f32[1,2,70] softcap=5 --check"
    check = kiln.run(call, device=device)["check"]
    assert check == {"elements": 140 * 33, "differing": 0, "tolerance": TOLERANCES[dtype]}


def test_the_report_states_a_tolerance_only_where_there_is_one(kiln):
    tiled = kiln.text("run softmax x=f16[2,9] --check --device cpu")
    assert re.search(r"tolerance +1/512 of a tensor's largest value", tiled)
    exact = "sgd p=f16[9] g=[p] lr=1 --check"
    assert "tolerance" not in kiln.text(f"run {exact} --device cpu")
    assert kiln.run(exact)["check"]["tolerance"] == 0


@pytest.mark.parametrize(
    ("dtype", "value", "differing"),
    [
        ("f32", "1000 + 0.05 * error", 0),
        ("f32", "1000 + 0.07 * error", 4),
        ("f32", "select(error == 0, f32(inf), 1e38)", 4),
        ("f32", "select(error == 0, f32(1), nan)", 4),
        ("i32", "1000000 + i32(error)", 4),
    ],
)
def test_check_finds_what_lies_outside_the_tolerance(kiln, dtype, value, differing):
    # The interpreter's dot is exact, and the CPU's loses the 1 between the large terms.
    kiln.write(
        "cancel.kiln",
        f"""kernel cancel(y: out {dtype}[4]) {{ grid p in 1 {{
          let terms = select(column_index(3) == 1, 1, f32(1 - column_index(3)) * 1e9)
          let error = 1 - dot(terms, broadcast(f32(1), 3, 1))
          y[column_index(4)] = {value}
        }} }}""",
    )
    assert (
        kiln.run("cancel.kiln --check", code=int(differing > 0))["check"]["differing"] == differing
    )


def test_attention_takes_packed_sequences_from_a_file(kiln, device):
    inputs = random_inputs((1, 2, 20, 16))
    offsets = dict.fromkeys(("q_offsets", "k_offsets"), np.array([0, 5, 20], np.int32))
    o = output_of(kiln, "attention", inputs | offsets, device)
    for rows in (slice(0, 5), slice(5, 20)):
        expected = causal_attention(*(x[:, :, rows] for x in inputs.values()))
        np.testing.assert_allclose(o[:, :, rows], expected, atol=1e-5)


def test_a_call_that_attention_refuses_is_a_wrong_call(kiln):
    call = "run attention q=f32[1,3,4,16] k=f32[1,2,4,16] v=[k] --device cpu"
    assert "'q' has 3 heads, no multiple of the 2 of 'k'" in kiln.refusal(call, code=2)


def test_bench_times_attention(kiln, device):
    report = kiln.report(f"bench attention q=bf16[1,2,128,64] k=[q] v=[q] --device {device}")
    assert report["bytes_moved"] == 4 * 2 * 128 * 64 * 2
    assert report["median_seconds"] > 0


def test_a_score_function_gives_its_own_values(kiln, device, documents):
    inputs = random_inputs((1, 2, 150, 64))
    slopes, ids = np.array([[0.5, 2]], np.float32), np.zeros((1, 150), np.int32)
    expected = causal_attention(
        **inputs, penalty=lambda distance: slopes[..., None, None] * np.log2(1 + distance)
    )
    o = output_of(kiln, documents, inputs | {"slopes": slopes[0], "ids": ids}, device, "")
    np.testing.assert_allclose(o, expected, atol=2e-5)


@pytest.mark.usefixtures("needs_nvrtc")
def test_a_score_function_keeps_tma_and_wgmma(kiln, documents):
    call = f"compile {documents} q=bf16[1,2,256,64] k=[q] v=[q] slopes=f32[2] ids=i32[1,256]"
    assembly = kiln.text(f"{call} --target sm_90a --emit assembly")
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "lg2.approx"):
        assert instruction in assembly
    (entry,) = kiln.report(f"{call} --target sm_90a")["entries"]
    notes = kiln.report(f"cache show {entry['id']}")["notes"]
    assert (notes["spill_bytes"], notes["serialized_wgmma"]) == ("0", "false")
