"""The start and the end of a rank."""

import contextlib
import gc
import time
from pathlib import Path

import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh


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
