"""The wheel, packed from build/release so that nothing is compiled again."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import kiln

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/release"


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_wheel_installs_and_runs_outside_the_checkout(tmp_path, monkeypatch):
    pytest.importorskip("scikit_build_core")
    if not (BUILD / "python").exists():
        pytest.skip("it needs build/release, with KILN_BUILD_PYTHON")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src/python/kiln", source / "src/python/kiln")
    (source / "docs").mkdir()
    for name in ("pyproject.toml", "CMakeLists.txt", "docs/python.md"):
        shutil.copy(ROOT / name, source / name)
    prefix = source / "src/python"
    run("cmake", "--install", BUILD, "--component", "python", "--prefix", prefix, cwd=tmp_path)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    no_cmake = ("--config-settings=wheel.cmake=false", "--config-settings=wheel.platlib=true")
    run(*pip, "wheel", "--no-build-isolation", "--no-index", *no_cmake, source, cwd=tmp_path)
    shutil.rmtree(source)

    (wheel,) = tmp_path.glob(f"kiln_jit-{kiln.__version__}-*.whl")
    venv.create(tmp_path / "venv", symlinks=True)
    programs = tmp_path / "venv/bin"
    run(*pip, "--python", programs / "python", "install", "--no-index", wheel, cwd=tmp_path)

    call = ("run", "lion", "p=f32[8]", "g=[p]", "m=[p]", "lr=1", "--device", "cpu", "--json")
    assert '"launches": 1' in run(programs / "kiln", *call, cwd=tmp_path)
    script = "import kiln; print(kiln.__file__, kiln.kernel('sgd'))"
    file, kernel = run(programs / "python", "-c", script, cwd=tmp_path).split(" ", 1)
    assert kernel.startswith("<kernel sgd<")
    assert Path(file).is_relative_to(tmp_path)
    assert Path(file).with_name("py.typed").exists()
