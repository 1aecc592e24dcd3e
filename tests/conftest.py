"""Tests take the package from PYTHONPATH or site-packages, or else from build/release."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "build/release/python"))
pytest.register_assert_rewrite("support.manual", "support.program")

from support.program import Program, binary_path  # noqa: E402


def pytest_configure(config):
    config.pluginmanager.import_plugin("support.required")


@pytest.fixture
def kiln(tmp_path):
    return Program(tmp_path, binary_path())


@pytest.fixture(scope="session")
def doctor(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("doctor"), binary_path()).report("doctor")


@pytest.fixture(scope="session")
def has_gpu(doctor):
    return any(f["topic"] == "cuda:0" and f["ok"] for f in doctor["findings"])


@pytest.fixture(params=["cpu", "cuda"])
def device(request, has_gpu):
    if request.param == "cuda" and not has_gpu:
        pytest.skip("it needs a GPU")
    return request.param


@pytest.fixture
def needs_nvrtc(doctor):
    (nvrtc,) = (finding for finding in doctor["findings"] if finding["topic"] == "nvrtc")
    if not nvrtc["ok"]:
        pytest.skip("it needs NVRTC: " + nvrtc["summary"])
