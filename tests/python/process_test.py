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


@pytest.fixture
def on_mock(tmp_path, mock_driver, needs_nvrtc):
    """Runs a script in which `driver` is the mock, and Kiln's."""
    prelude = f"""
        import ctypes, threading, time, weakref, kiln
        from helpers import SCALE, Elsewhere
        driver = ctypes.CDLL("{mock_driver}")
        scale, y = kiln.parse(SCALE), Elsewhere(Elsewhere.CUDA)

        def call_on_temporary(kind=Elsewhere):
            x, freed = kind(Elsewhere.CUDA), threading.Event()
            weakref.finalize(x.array, freed.set)
            scale([x], [y])
            return freed
    """
    return lambda script: run_python(prelude + script, tmp_path, KILN_LIBCUDA=mock_driver)


def test_a_dlpack_temporary_lives_until_its_kernel_has_ended(on_mock):
    script = """
        driver.mock_cuda_set_busy(1)
        events = [call_on_temporary() for _ in range(300)]
        time.sleep(0.1)
        print(sum(freed.is_set() for freed in events))
        driver.mock_cuda_set_busy(0)
        print(sum(freed.wait(60) for freed in events))
        # Exit waits for none.
        driver.mock_cuda_set_busy(1)
        call_on_temporary()
    """
    assert on_mock(script) == "0\n300"


def test_a_dlpack_temporary_lives_as_long_as_a_graph_that_captured_it(on_mock):
    script = """
        from kiln import _frameworks
        classify = _frameworks.classify
        on_a_stream = _frameworks.Framework(current_stream=lambda _: 16)
        _frameworks.classify = lambda cls: on_a_stream if cls is Elsewhere else classify(cls)
        context, graph, stream = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(16)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        driver.cuCtxPushCurrent_v2(context)
        assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
        freed = call_on_temporary()
        assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
        print(freed.wait(0.1))
        driver.cuGraphDestroy(graph)
        print(freed.wait(60))
    """
    assert on_mock(script) == "False\nTrue"


def test_a_producer_is_told_of_the_stream_that_the_launch_goes_on(on_mock):
    script = """
        class Watched(Elsewhere):
            def __dlpack__(self, stream=None):
                print(stream)
                return super().__dlpack__()
        call_on_temporary(Watched)
    """
    # DLPack's number for the legacy default stream.
    assert on_mock(script) == "1"


def test_a_jax_temporary_is_not_reused_while_the_stream_is_busy(tmp_path, gpu):
    script = """
        import jax, jax.numpy as jnp, torch, kiln
        from helpers import SCALE
        if jax.default_backend() != "gpu":
            raise SystemExit(print("no GPU"))
        scale, y = kiln.parse(SCALE), torch.zeros(1 << 20, device="cuda")
        scale(jnp.full(1 << 20, 5.0), y)
        torch.cuda.synchronize()
        x = jnp.full(1 << 20, 1.0).block_until_ready()
        torch.cuda._sleep(1_000_000_000)
        scale(x, y)
        del x
        others = jax.block_until_ready([jnp.full(1 << 20, 7.0) for _ in range(8)])
        print(y.unique().tolist())
    """
    result = run_python(script, tmp_path, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if result == "no GPU":
        pytest.skip("it needs JAX for a GPU")
    assert result == "[2.0]"


def test_a_failed_check_on_the_gpu_is_raised_by_check_or_else_said_at_exit(tmp_path, gpu):
    script = """
        import os, torch, kiln
        os.dup2(1, 2)
        kernel = kiln.parse('kernel k(x: inout f32[1]) { require x[0] > 0, "x is {}", x[0] }')
        for value in (-1.0, -2.0):
            kiln.check()
            kernel(torch.tensor([value], device="cuda"))
            torch.cuda.synchronize()
            try:
                if value == -1:
                    kiln.check()
            except kiln.ArgumentError as error:
                print(error, flush=True)
    """
    lines = run_python(script, tmp_path).splitlines()
    assert [line.partition("x is ")[2][:2] for line in lines[-2:]] == ["-1", "-2"]
    assert lines[-1].startswith("kiln: warning: ")
