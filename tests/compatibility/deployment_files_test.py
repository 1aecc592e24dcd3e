"""A manifest, a bundle and kernel files that release 0.1 wrote or read.

The manifest was recorded from a program that called both kernels of activate.kiln, the library's
lion, `kiln.torch.AdamW`, and `chain(clip_by_global_norm, adamw)`. The bundle is its exact build for
x86-64-v3, with a tuned width for each level of CPU. private.manifest was recorded from
private.kiln, which calls functions of the library that were never public.
"""

import ast
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.bundles import texts_in
from support.program import NO_COMPILERS

STORED = Path(__file__).parent / "0.1"
KERNELS = ["activate", "adamw", "lion", "optimizer", "telltale"]
SERVER = {"KILN_BUNDLES": "rebuilt.kilnbundle", "KILN_COMPILE": "never", **NO_COMPILERS}


@pytest.fixture(autouse=True)
def _stored_files(kiln):
    for name in ("app.manifest", "app.kilnbundle", "activate.kiln", "leaky.kiln"):
        shutil.copy(STORED / name, kiln.folder)


def kernels_in(entries):
    return sorted({entry["key"]["kernel"] for entry in entries})


def outputs(kiln, call):
    report = kiln.run(f"{call} --output out.safetensors", env=SERVER)
    assert report["compiles"] == 0
    return load_file(kiln.folder / "out.safetensors")


def rebuild(kiln, manifest):
    """Builds the manifest, and writes each kernel's migrated text as NAME/0.kiln, 1.kiln..."""
    command = ["compile", "--manifest", manifest, "--target=cpu", "--exact", "-o", "first"]
    assert kiln.execute(command).stderr == ""
    kiln.text("compile --manifest first -o rebuilt.kilnbundle")
    assert (kiln.folder / "first").read_bytes() == (kiln.folder / "rebuilt.kilnbundle").read_bytes()
    migrated = kiln.report("cache show --bundle first")["manifest"]
    texts = texts_in(migrated)
    for label, name in re.findall(r"^\+ (@\w+):(\w+)", migrated, re.M):
        (kiln.folder / name).mkdir(exist_ok=True)
        for number, text in enumerate(texts[label]):
            kiln.write(
                f"{name}/{number}.kiln", re.sub(r"import  _(\d+)", r'import "\1.kiln"', text)
            )
    return migrated


def test_a_bundle_is_listed_and_each_entry_is_whole(kiln):
    entries = kiln.entries("app.kilnbundle")
    assert kernels_in(entries) == KERNELS
    assert [entry["problem"] for entry in entries] == [None] * 7
    report = kiln.report("cache verify --bundle app.kilnbundle", code=1)
    assert (report["checked"], report["unusable"]) == (7, [])
    (only_problem,) = report["problems"]
    assert "is from another build of Kiln" in only_problem


def test_a_bundle_is_built_again_by_the_command_that_its_refusal_gives(kiln):
    env = SERVER | {"KILN_BUNDLES": "app.kilnbundle"}
    refusal = kiln.refusal("run activate.kiln:activate x=f32[4] --device cpu", code=1, env=env)
    assert "is from another build of Kiln: 0.1.0" in refusal
    assert kiln.execute(re.search("rebuild it: kiln (.*)", refusal)[1]).stderr == ""
    entries = kiln.entries("app.kilnbundle")
    assert (kernels_in(entries), len(entries)) == (KERNELS, 7)
    assert {entry["key"]["target"] for entry in entries} == {"x86-64-v3"}


@pytest.mark.parametrize("source", ["app.manifest", "app.kilnbundle"])
def test_what_was_recorded_builds_and_runs_with_no_compiler(kiln, source):
    rebuild(kiln, source)
    assert kernels_in(kiln.entries("rebuilt.kilnbundle")) == KERNELS

    assert outputs(kiln, "activate.kiln:activate x=f32[2]:-8")["y"].tolist() == [-2, -2]
    assert outputs(kiln, "lion p=f32[2]:1 g=[p]:3 m=[p]:0 lr=0.5")["p"].tolist() == [0.5, 0.5]

    state = (
        "p=f32[2]x2:1 g=[p]:3 clip_norm=f32[]:0 adamw_count=i32[]:0 adamw_mu=[p]:0 adamw_nu=[p]:0"
    )
    settings = (
        "clip_max_norm=1 adamw_b1=0.9 adamw_b2=0.999 adamw_eps=0.5 adamw_eps_root=0 "
        "adamw_learning_rate=0.1 adamw_weight_decay=0.25"
    )
    stepped = outputs(kiln, f"optimizer/0.kiln {state} {settings}")
    # The norm is 6, so each gradient is clipped to 0.5.
    expected = {
        "clip_norm": 6,
        "adamw_count": 1,
        "adamw_mu": 0.1 * 0.5,
        "adamw_nu": 0.001 * 0.5**2,
        "p": 1 - 0.1 * (0.5 / (0.5 + 0.5) + 0.25),
    }
    assert {name.split(".")[0] for name in stepped} == set(expected)
    for name, values in stepped.items():
        np.testing.assert_allclose(values, expected[name.split(".")[0]], rtol=1e-6)


def test_a_tuned_setting_survives_the_rebuild(kiln):
    kiln.text("compile --manifest app.kilnbundle --target cpu --exact -o rebuilt.kilnbundle")
    widths = [outputs(kiln, f"activate.kiln:telltale y=f32[{n}]")["y"][-1] for n in (100, 200)]
    assert widths == [16, 8]


def test_stored_text_keeps_the_functions_that_were_not_public(kiln):
    rebuild(kiln, STORED / "private.manifest")
    results = outputs(kiln, "private/0.kiln x=f32[2]:0.5")
    assert (results["y"].tolist(), results["codes"].tolist()) == ([-0.5, -0.5], [219, 219])


def test_a_recorded_copy_of_attention_keeps_its_edited_score_and_gradients(kiln):
    rebuild(kiln, STORED.parent / "recorded-0.1.manifest")
    q, k, v, d_o = np.random.default_rng(0).standard_normal((4, 1, 1, 40, 16), np.float32)
    inputs = {"q": q, "k": k, "v": v, "slopes": np.full((1, 1), 0.5, np.float32)}
    save_file(inputs, kiln.folder / "in.safetensors")
    forward = outputs(kiln, "attention/0.kiln --inputs in.safetensors lse=f32[1,1,40]")
    save_file(inputs | forward | {"d_o": d_o}, kiln.folder / "in.safetensors")
    backward = outputs(kiln, "attention_backward/0.kiln --inputs in.safetensors")

    distance = abs(np.arange(40)[:, None] - np.arange(40))
    weights = np.exp(q @ k.mT / 4 - 0.5 * np.log2(1 + distance))
    weights /= weights.sum(-1, keepdims=True)
    o = weights @ v
    d_scores = weights * (d_o @ v.mT - (d_o * o).sum(-1, keepdims=True))
    expected = {"o": o, "dq": d_scores @ k / 4, "dk": d_scores.mT @ q / 4, "dv": weights.mT @ d_o}
    for name, values in expected.items():
        np.testing.assert_allclose((forward | backward)[name], values, atol=1e-4)


def test_processes_record_into_a_manifest_of_format_1_and_it_loses_nothing(kiln):
    earlier = (STORED / "app.manifest").read_text()
    migrated = rebuild(kiln, "app.manifest")
    calls = ["activate.kiln:activate x=f32[2]", "activate.kiln:activate x=f16[2]"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda call: kiln.run(call, env={"KILN_RECORD": "app.manifest"}), calls * 4))
    recorded = (kiln.folder / "app.manifest").read_text()
    assert recorded.startswith(earlier + "+ kiln-manifest 2;\n")
    assert len(recorded.splitlines()) == len(earlier.splitlines()) + 4

    # Release 0.1 may still be recording, and the lines may be sorted.
    kiln.write("app.manifest", recorded + (STORED / "private.manifest").read_text())
    whole = rebuild(kiln, "app.manifest")
    gained = set(whole.splitlines()) - set(migrated.splitlines())
    assert set(migrated.splitlines()) < set(whole.splitlines())
    assert sorted(re.findall(r"^\+ @\w+:(.*);", "\n".join(gained), re.M)) == [
        "activate x=f16 y=f16",
        "private x=f32 y=f32 codes=u8",
    ]
    lines = (kiln.folder / "app.manifest").read_text().splitlines()
    kiln.write("sorted", "\n".join(sorted(lines, reverse=True)))
    assert rebuild(kiln, "sorted") == whole


def test_a_file_that_imports_a_retired_module_is_told_what_to_write(kiln):
    recorded = (STORED.parent / "recorded-0.1.manifest").read_text()
    copy = re.search(r'^\+ @\w+ ("import attention_blocks.*");$', recorded, re.M)[1]
    kiln.write("mine.kiln", ast.literal_eval(copy))
    message = kiln.execute("check mine.kiln", code=1).stderr
    assert "mine.kiln:1:8: error: the library has no module 'attention_blocks'" in message
    assert "call `attend(q, k, v, o, score = fn(s, at) => ..." in message
