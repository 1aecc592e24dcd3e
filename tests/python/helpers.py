import contextlib
import ctypes
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import kiln

SCALE = """
kernel scale<T: float>(x: T[*n], y: out T[*n], by: f32 = 2) {
  each i in n { y[i] = T(f32(x[i]) * by) }
}
"""


def run_python(script, folder, **variables):
    """What a script prints in a new process, whose cache is in `folder`."""
    path = os.pathsep.join([str(Path(kiln.__file__).parents[1]), str(Path(__file__).parent)])
    own = {"PYTHONPATH": path, "KILN_CACHE_DIR": folder / "cache", **variables}
    file = folder / "script.py"
    file.write_text(textwrap.dedent(script))
    result = subprocess.run(
        [sys.executable, file],
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in own.items()},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@contextlib.contextmanager
def refused(message):
    """Expects an ArgumentError that holds `message`, with no other exception behind it."""
    with pytest.raises(kiln.ArgumentError, match=re.escape(message)) as caught:
        yield
    assert caught.value.__context__ is None


def keys_loaded():
    stats = kiln.stats()
    return stats["compiles"] + stats["disk_hits"]


class Elsewhere:
    """Four floats that claim to be on a device of another DLPack type."""

    CUDA, METAL, ROCM = 2, 8, 10

    def __init__(self, device_type):
        self.array, self.device_type = np.zeros(4, np.float32), device_type

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int32.from_address(tensor + 8).value = self.device_type
        return capsule
