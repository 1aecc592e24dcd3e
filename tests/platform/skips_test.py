"""The test suites' own account of what they could not run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import NO_COMPILERS, binary_path

NO_GPU = {"KILN_LIBCUDA": "/nowhere/libcuda.so.1"}
SKIPPED = 4
ON_A_GPU = "*past 2^31 elements on the GPU*"


def run(command, variables, **options):
    others = {name: value for name, value in os.environ.items() if not name.startswith("KILN_TEST")}
    result = subprocess.run(
        command, env=others | variables, capture_output=True, text=True, check=False, **options
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def run_case(program, case, **variables):
    return run([binary_path().with_name(program), case], NO_GPU | variables)


@pytest.mark.parametrize(
    ("program", "case", "need"),
    [("kernels_test", ON_A_GPU, "gpu"), ("threads_test", "*compile for GPUs*", "nvrtc")],
)
def test_a_cpp_test_that_cannot_run_is_skipped_or_if_required_fails(program, case, need):
    status, output = run_case(program, case, **NO_COMPILERS)
    assert status == SKIPPED
    assert "skipped 1 of 1 test cases" in output
    status, output = run_case(program, case, **NO_COMPILERS, KILN_TEST_REQUIRE=f"peers,{need}")
    assert status == 1
    assert f"KILN_TEST_REQUIRE asks for {need}" in output


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"KILN_TEST_LOWERINGS": "GPU,CPU"}, "asks for GPU: there is no GPU"),
        ({"KILN_TEST_LOWERINGS": "CPU,gpu"}, "has 'gpu', which is no lowering"),
        ({"KILN_TEST_REQUIRE": "llvm", **NO_COMPILERS}, "KILN_TEST_REQUIRE asks for llvm"),
        ({"KILN_TEST_REQUIRE": "cuda"}, "but has 'cuda'"),
    ],
)
def test_a_back_end_that_is_asked_for_is_never_left_out(variables, message):
    status, output = run_case("tiles_test", "*idioms of an online softmax*", **variables)
    assert status == 1
    assert message in output


def test_a_cpp_run_that_matches_no_test_fails():
    assert run_case("threads_test", "no such test")[0] == 1


@pytest.mark.parametrize(
    ("required", "summary"),
    [("", "3 skipped"), ("gpu", "1 failed, 2 skipped"), ("peers", "2 skipped, 1 error")],
)
def test_a_python_skip_fails_if_what_it_lacks_is_required(tmp_path, required, summary):
    (tmp_path / "peer_test.py").write_text("import pytest; pytest.importorskip('absent_peer')")
    (tmp_path / "hardware_test.py").write_text(
        "import pytest\n"
        "def test_gpu(): pytest.skip('it needs a GPU')\n"
        "def test_amx(): pytest.skip('this CPU has no AMX')\n"
    )
    variables = {
        "KILN_TEST_REQUIRE": required,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_ADDOPTS": "-p support.required --continue-on-collection-errors",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    status, output = run([sys.executable, "-m", "pytest"], variables, cwd=tmp_path)
    assert status == (1 if required else 0)
    assert f"= {summary} in" in output
