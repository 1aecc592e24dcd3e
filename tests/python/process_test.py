"""What Kiln does to the process that imports it."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import run_python

MOCK_DRIVER = Path(__file__).parents[2] / "build/release/tests/support/mock_cuda/libmock_cuda.so"

GPU_CALL = """
        import kiln
        from helpers import SCALE, Elsewhere
        try:
            kiln.parse(SCALE)(Elsewhere(Elsewhere.CUDA), Elsewhere(Elsewhere.CUDA))
            print(kiln.stats()["launches"], "launch")
        except kiln.DeviceError as error:
            print(error)
"""


@pytest.fixture
def mock_driver(tmp_path):
    if not MOCK_DRIVER.exists():
        pytest.skip("it needs the mock driver of build/release")
    (tmp_path / "driver").mkdir()
    return shutil.copy(MOCK_DRIVER, tmp_path / "driver/libcuda.so.1")


@pytest.fixture
def stub_folder(tmp_path):
    if shutil.which("cc") is None:
        pytest.skip("it needs a C compiler")
    (tmp_path / "stubs").mkdir()
    command = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "stubs/libcuda.so.1"]
    subprocess.run(command, input=b"int cuInit(unsigned flags) { return 34; }", check=True)
    return tmp_path / "stubs"


def test_importing_loads_no_framework_driver_or_compiler(tmp_path):
    script = """
        import sys, kiln
        kiln.kernel("lion")
        maps = open("/proc/self/maps").read()
        print([name for name in ("libcuda", "libnvrtc", "libLLVM") if name in maps],
              [name for name in ("torch", "numpy") if name in sys.modules], kiln.stats())
    """
    assert run_python(script, tmp_path) == "[] [] {'compiles': 0, 'disk_hits': 0, 'launches': 0}"


def test_other_threads_run_during_a_compile(tmp_path):
    # With so long a switch interval, the main thread runs only when the other gives the GIL up.
    script = """
        import sys, threading, kiln, numpy as np
        lion, x = kiln.kernel("lion"), np.ones((3, 4), np.float32)
        sys.setswitchinterval(1000)
        thread = threading.Thread(target=lion, args=(*x, 0.5))
        thread.start()
        during = kiln.stats()["launches"]
        thread.join()
        print(during, kiln.stats()["launches"])
    """
    assert run_python(script, tmp_path) == "0 1"


def test_a_forked_child_runs_cpu_kernels(tmp_path):
    script = """
        import os, kiln, numpy as np
        lion, x = kiln.kernel("lion"), np.ones((3, 1 << 20), np.float32)
        lion(*x, 0.25)
        if os.fork() == 0:
            lion(*x, 0.25)
            print(np.unique(x[0]))
        else:
            assert os.wait()[1] == 0
    """
    assert run_python(script, tmp_path) == "[0.5]"


def test_a_missing_llvm_is_a_compile_error_that_names_the_setting(tmp_path):
    script = """
        import kiln, numpy as np
        try:
            kiln.kernel("lion")(*np.ones((3, 4), np.float32), 0.5)
        except kiln.CompileError as error:
            print(error)
    """
    assert "KILN_LIBLLVM" in run_python(script, tmp_path, KILN_LIBLLVM=tmp_path / "absent.so")


def test_with_no_device_the_error_says_so(tmp_path, mock_driver):
    message = run_python(GPU_CALL, tmp_path, KILN_LIBCUDA=mock_driver, MOCK_CUDA_INIT=100)
    assert "reports no device" in message


def test_hidden_gpus_are_diagnosed(tmp_path, gpu):
    message = run_python(GPU_CALL, tmp_path, CUDA_VISIBLE_DEVICES="")
    assert "reports no device, with CUDA_VISIBLE_DEVICES=''" in message


def test_a_loaded_driver_wins_over_a_stub(tmp_path, mock_driver, stub_folder, request):
    request.getfixturevalue("needs_nvrtc")
    script = f"""
        import ctypes
        ctypes.CDLL("{mock_driver}")
        {GPU_CALL}
    """
    assert run_python(script, tmp_path, LD_LIBRARY_PATH=stub_folder) == "1 launch"


def test_torchs_driver_wins_over_a_stub(tmp_path, gpu, stub_folder):
    torch.zeros(1, device=gpu)
    words = Path("/proc/self/maps").read_text().split()
    driver = Path(next(word for word in words if "/libcuda.so." in word))
    script = f"""
        import ctypes
        ctypes.CDLL("{driver}")
        import torch, kiln
        x = torch.ones(3, 2, device="cuda")
        kiln.kernel("lion")(*x, 0.25)
        print(x[0].tolist())
    """
    search_path = f"{stub_folder}:{driver.parent}"
    assert run_python(script, tmp_path, LD_LIBRARY_PATH=search_path) == "[0.75, 0.75]"
