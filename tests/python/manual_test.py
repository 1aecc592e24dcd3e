"""Follows each page of the manual, block by block. tests/manual has the C and C++ examples."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from dense_flex import dense
from safetensors.torch import load_file, save_file
from support.manual import PAGES, ROOT, blocks
from support.program import SCALE, binary_path
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import kiln
import kiln.jax
import kiln.torch

pytestmark = pytest.mark.usefixtures("needs_nvrtc")


def block(page, language, number=0):
    return blocks(page, language)[number][1]


def save_kernel(text):
    if name := re.search(r"^kernel (\w+)", text, re.MULTILINE):
        Path(f"{name[1]}.kiln").write_text(text)


def follow(page, on_kiln=save_kernel, **given):
    """Returns the page's Python names. `given` are those that it takes for granted."""
    names = {"kiln": kiln, "torch": torch, **given}
    for language, text in blocks(page, "kiln", "sh", "python"):
        if language == "kiln":
            on_kiln(text)
        elif language == "sh":
            subprocess.run(["bash", "-e", "-o", "pipefail", "-c", text], check=True)
        else:
            exec(text if torch.cuda.is_available() else text.replace('"cuda"', '"cpu"'), names)
    return names


def passed_checks(capfd):
    return len(re.findall(r"check +0 of", capfd.readouterr().out))


@pytest.fixture(autouse=True)
def _a_readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("build").mkdir()
    Path("build/release").symlink_to(binary_path().parents[1])
    folders = [tmp_path, binary_path().parent, Path(sys.executable).parent, os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("PYTHONPATH", str(Path(kiln.__file__).parents[1]))


def test_the_numerics_page():
    texts = []
    follow("numerics", on_kiln=texts.append)
    q = torch.empty(2, dtype=torch.float8_e4m3fn)
    kiln.parse(texts[0])(torch.tensor([1.0, 999.0]), q, 0.5)
    assert q.float().tolist() == [2, 448]


def test_every_example_has_a_test():
    native = "".join(path.read_text() for path in ROOT.glob("tests/manual/*.*"))
    for page in PAGES:
        if blocks(page, "kiln", "sh", "python"):
            assert re.search(rf'follow\(\s*"{page}"', Path(__file__).read_text()), page
        for language in ("c", "cpp", "cmake"):
            for number, _ in enumerate(blocks(page, language), start=1):
                assert f"{page}-{number}.{language}.inc" in native


def test_muon():
    model = torch.nn.Sequential()
    model.blocks, model.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 4)
    optimizer = follow("muon", model=model)["optimizer"]
    model(torch.randn(3, 8)).square().sum().backward()
    optimizer.step()
    states = [optimizer.state[p] for p in model.parameters()]
    assert ["momentum_buffer" in state for state in states] == [True, False, False, False]
    assert all(state["exp_avg"].any() for state in states[1:])


def test_the_readme(capfd):
    y = torch.ones(3)
    follow("README", y=y, x=torch.full((3,), 4.0))
    assert passed_checks(capfd) == 1
    assert y.tolist() == [3, 3, 3]


def test_the_tutorial(capfd):
    assert follow("tutorial")["table"].grad.abs().max() > 0
    shown = capfd.readouterr().out
    assert len(re.findall(r"check +0 of", shown)) == 2
    assert "disk hit" in shown
    assert "argument 'y'" in shown


def test_the_command_line(capfd):
    model = {"h.0.weight": torch.zeros(4), "h.0.attn.bias": torch.ones(4)}
    save_file(model, "tiny.safetensors")
    # tests/peers/gpt2_test.py takes this step on the real checkpoint.
    Path("hf").write_text('#!/bin/sh\ncp tiny.safetensors "$3"\n')
    Path("hf").chmod(0o755)
    Path("app.manifest").write_text("sgd p=f32 g=f32\n")
    follow("command-line")
    stepped = load_file("stepped.safetensors")
    assert_close(stepped["h.0.weight"].abs(), torch.full((4,), 1e-4))
    assert_close(stepped["h.0.attn.bias"], model["h.0.attn.bias"])
    assert set(load_file("state.safetensors")) == {"p", "m"}
    assert "__global__" in capfd.readouterr().out


def test_deployment(capfd, monkeypatch):
    # No folder can be made there, so only the bundle spares the second run a compile.
    monkeypatch.setenv("KILN_CACHE_DIR", "/dev/null/cache")
    Path("train.py").write_text(
        "import kiln, numpy\n"
        "p = numpy.ones(4, 'f')\n"
        "kiln.kernel('sgd')(p, p.copy(), lr=0.25)\n"
        "print('trained', p[0], kiln.stats()['compiles'])\n"
    )
    follow("deployment")
    assert re.findall(r"trained .*", capfd.readouterr().out) == ["trained 0.75 1", "trained 0.75 0"]


def test_the_manifest_that_deployment_shows():
    Path("kernels").mkdir()
    Path("kernels/scale.kiln").write_text(SCALE)
    Path("app.manifest").write_text(block("deployment", "manifest"))
    build = "kiln compile --manifest app.manifest --target cpu --exact -o app.kilnbundle"
    subprocess.run(build.split(), check=True)
    listed = subprocess.check_output(
        ["kiln", "cache", "ls", "--bundle", "app.kilnbundle"], text=True
    )
    names = ("attention(", "adamw(", "scale(", "lion(")
    assert [listed.count(name) for name in names] == [8, 2, 1, 1]


def test_the_language():
    follow("language")
    x = torch.tensor([3.0, -4.0])
    kiln.load("clip.kiln")(x)
    assert_close(x, torch.tensor([0.6, -0.8]))

    codes, scales = torch.empty(2, dtype=torch.int8), torch.empty(1)
    kiln.load("quantize.kiln")(x, codes, scales)
    assert codes.tolist() == [95, -127]

    rows = torch.randn(3, 600)
    swapped = rows.roll(300, 1)
    kiln.load("swap_halves.kiln")(rows)
    assert torch.equal(rows, swapped)

    user = """kernel user(table: f32[n], y: out f32[4]) {
      let whole, part = split(f32(2.25))
      y[0], y[1], y[2], y[3] = f32(ramp(50)), whole, part, lookup(table, 1)
    }"""
    y = torch.empty(4)
    kiln.parse(block("language", "kiln", 5) + user)(x, y)
    assert_close(y, torch.tensor([0.5, 2, 0.25, -0.8]))


def test_the_languages_functions_and_records():
    follow("language")
    x, y = torch.tensor([3.0, -4.0]), torch.empty(2)
    kiln.load("leaky.kiln")(x, y, slope=0.5)
    assert y.tolist() == [3, -2]
    kiln.load("range.kiln")(x, y)
    assert y.tolist() == [-4, 3]


def test_derivatives():
    follow("derivatives")
    a, b, seed = torch.randn(3, 9).unbind()
    gain, y, found = torch.tensor(0.7, requires_grad=True), torch.empty(9), torch.empty(())

    kiln.load("swiglu.kiln", "swiglu_backward")(a, b, grad_y=seed, grad_b=y)
    assert_close(y, seed * torch.nn.functional.silu(a))
    kiln.load("solve.kiln")(torch.ones(9), y)
    assert_close(y, y.cos())
    backward = kiln.load("scaled.kiln", "scaled_backward")
    backward(a, gain.detach(), grad_y=seed, grad_x=y, grad_gain=found)
    assert_close(found, torch.autograd.grad((gain * a).tanh(), gain, seed)[0])


def test_tiles(capfd):
    follow("tiles")
    assert passed_checks(capfd) == 1
    x, columns, rows = torch.randn(70, 200), torch.zeros(200), torch.empty(70)
    kiln.load("column_totals.kiln")(x, columns)
    kiln.load("row_totals.kiln")(x, rows)
    assert_close((columns, rows), (x.sum(0), x.sum(1)), atol=1e-4, rtol=0)
    # Their squares have rank 1.
    matrices = [torch.outer(torch.randn(m), torch.randn(n)) for m, n in [(20, 8), (3, 300)]]
    signs = [matrix.sign() for matrix in matrices]
    kiln.load("factored.kiln")(matrices)
    assert_close(matrices, signs)


def test_the_kernels(capfd):
    follow("kernels")
    assert passed_checks(capfd) == 3
    p, expected = torch.ones(9), torch.ones(9)
    expected.grad = torch.randn(9)
    kiln.load("rmsprop.kiln")(p, expected.grad, torch.zeros(9), lr=0.1)
    torch.optim.RMSprop([expected], lr=0.1).step()
    assert_close(p, expected)


def test_attention(capfd):
    follow("attention")
    assert passed_checks(capfd) == 5


def test_flex_attention():
    names = follow("flex-attention")
    q, k, v, table = (names[name] for name in ("q", "k", "v", "table"))

    def loss():
        o, _ = dense(q, k, v, names["relative_bias"], names["mask"].mask_mod)
        return (o - v).square().mean().item()

    trained = loss()
    table.detach().zero_()
    assert trained < names["loss"].item() < 0.1 * loss()


def test_sparse_attention():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 1, 12, 4096, 16, device=device)
    padding = torch.zeros(1, 4096, device=device)
    padding[0, 1:] = -math.inf
    names = follow("sparse", q=q, k=k, v=v, padding=padding)
    # The last query sees the first block, and the last window.
    seen = [*range(64), *range(4096 - 512, 4096)]
    expected = scaled_dot_product_attention(q[:, :, -1:], k[:, :, seen], v[:, :, seen])
    assert_close(names["o"][:, :, -1:], expected)
    assert_close(names["context"][:, :, 5], v[:, :, 0])


def test_tuning():
    q, k, v, o = torch.randn(4, 1, 1, 64, 16)
    assert follow("tuning", q=q, k=k, v=v, o=o)["tuning"]["seconds"] > 0
    x, y = torch.randn(2, 3, 300)
    kiln.load("negate.kiln")(x, y)
    assert_close(y, -x)


@pytest.mark.usefixtures("installed")
def test_python():
    x, y, z = torch.ones(3, 4)
    given = {"x": x.clone(), "y": y, "z": z, "model": torch.nn.Linear(2, 2)}
    names = follow("python", **given)
    assert isinstance(names["optimizer"], kiln.torch.Lion)
    assert (names["x"].tolist(), z.tolist()) == ([1] * 4, [2] * 4)
    assert names["x"].grad.tolist() == [2] * 4


def test_optimizers():
    model = torch.nn.Linear(2, 2)
    names = follow("optimizers", model=model)
    model(torch.ones(2)).mul(math.nan).sum().backward()
    names["optimizer"].step()
    assert names["optimizer"].step_was_skipped
    assert (names["count"], names["resumed"]["adamw_count"]) == (1, 0)
    masters = names["tx"].master_weights(names["params"], names["state"])
    assert float(masters["w"].mean()) == pytest.approx(1 - 2e-5, abs=1e-6)

    p, expected = torch.ones(9), torch.ones(9)
    p.grad = expected.grad = torch.randn(9)
    rule = kiln.optim.custom(block("optimizers", "kiln"), learning_rate=0.1, decay=0.99)
    kiln.torch.Optimizer([p], rule).step()
    torch.optim.RMSprop([expected], lr=0.1).step()
    assert_close(p, expected)


@pytest.mark.usefixtures("installed")
def test_flash_attn():
    names = follow("flash-attn")
    # The first sequence has only its new key.
    assert_close(names["o"][0], names["v"][0].repeat_interleave(4, 1))
    assert torch.equal(names["k_cache"][1, 300], names["k"][1, 0])
    assert_close(names["first"], names["v"].repeat_interleave(4, 2), rtol=2**-4, atol=1e-4)


def test_jax():
    assert follow("jax")["z"].tolist() == [1, 3, 5]


def test_transformers():
    names = follow("transformers")
    second = names["model"](names["tokens"][:, 50:]).logits
    assert_close(names["output"].logits[:, 50:], second)
    assert isinstance(names["optimizer"], kiln.torch.AdamW)
    assert names["optimizer"].param_groups[0]["stochastic_rounding"]
