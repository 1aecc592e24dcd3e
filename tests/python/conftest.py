import sys

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return request.param


def _take_replaced_modules():
    names = [name for name in sys.modules if name.startswith(("flash_attn", "deepspeed"))]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def installed(monkeypatch):
    """kiln.compat.install(), for one test, before any import of what it replaces."""
    import kiln.compat

    # Trainer, in an earlier test of this process, imports DeepSpeed.
    earlier = _take_replaced_modules()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    kiln.compat.install()
    yield
    _take_replaced_modules()
    sys.modules.update(earlier)
