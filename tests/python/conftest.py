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


@pytest.fixture
def installed(monkeypatch):
    """kiln.compat.install(), for one test."""
    import kiln.compat

    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    kiln.compat.install()
    yield
    for name in [name for name in sys.modules if name.startswith(("flash_attn", "deepspeed"))]:
        del sys.modules[name]
