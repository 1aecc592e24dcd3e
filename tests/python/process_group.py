"""The start and the end of a rank."""

import contextlib
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh

import kiln


def results_of_two_ranks(module, folder):
    """Runs `module` under torchrun, and reads what each rank has saved in `folder`."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    own = {"PYTHONPATH": str(Path(kiln.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*torchrun, *rendezvous, module.__file__, folder],
        env=os.environ | own | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def gloo_workers():
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_text())
    return [name for name in names if name.startswith("pt_gloo")]


@contextlib.contextmanager
def two_ranks(**options):
    """A mesh whose threads have ended by the time that Python exits.

    A gloo worker takes the GIL to free its last collective's tensors, after the caller has gone on.
    If Python is exiting by then, it ends the thread inside a destructor, and the process aborts.
    The workers are joined when the group is freed, which destroy_process_group does not ensure.
    """
    dist.init_process_group("gloo", world_size=2, **options)
    mesh = init_device_mesh("cpu", (2,))
    yield mesh
    assert gloo_workers()
    dist.destroy_process_group()
    # DTensor's caches keep the mesh for good, and the mesh keeps the group.
    mesh._pg_registry.clear()
    gc.collect()
    # /proc lists a thread for a moment after it has been joined.
    deadline = time.monotonic() + 60
    while gloo_workers():
        assert time.monotonic() < deadline, "something still holds the process group"
        time.sleep(0.01)
