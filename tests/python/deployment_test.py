"""Recording a program, running it from a bundle, and `kiln.configure`."""

import os

from helpers import run_python
from support.program import NO_COMPILERS

TRAINING = """
    import hashlib, os, kiln, kiln.torch, torch
    from kiln import optim

    torch.manual_seed(0)
    torch.set_num_threads(1)
    device = os.environ["DEVICE"]
    square = kiln.torch.differentiable(
        kiln.parse("kernel f(x: f32[*n], y: out f32[*n]) { each i in n { y[i] = x[i] * x[i] } }"),
        kiln.parse('''kernel df(x: f32[*n], grad_y: f32[*n], grad_x: out f32[*n]) {
                        each i in n { grad_x[i] = 2 * x[i] * grad_y[i] } }'''),
    )
    first, second = (torch.nn.Linear(16, 16).to(device) for _ in range(2))
    rule = optim.chain(optim.clip_by_global_norm(1.0), optim.lion(1e-3))
    optimizers = [
        kiln.torch.AdamW(first.parameters()),
        kiln.torch.Optimizer(second.parameters(), rule),
    ]
    x = torch.randn(1, 2, 24, 16).to(device)
    for _ in range(5):
        y = first(x)
        y = kiln.torch.attention(y, y, y, causal=True, deterministic=True)
        square(second(y) - x).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    results = [*first.parameters(), *second.parameters()]
    bits = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in results)
    print(kiln.stats()["compiles"], hashlib.sha256(bits).hexdigest())
"""


def test_a_recorded_training_run_repeats_from_a_moved_bundle_with_no_compiler(kiln, device):
    recorded = run_python(TRAINING, kiln.folder, DEVICE=device, KILN_RECORD="app.manifest")
    compiles, bits = recorded.split()
    assert int(compiles) == len(kiln.entries()) >= 6

    target = kiln.entries()[0]["key"]["target"]
    command = f"compile --manifest app.manifest --target {target} -o app.kilnbundle"
    kiln.text(command, env={"KILN_LIBCUDA": "/nowhere/libcuda.so.1"})
    server = kiln.folder / "server"
    server.mkdir()
    moved = (kiln.folder / "app.kilnbundle").rename(server / "moved")
    assert (
        run_python(TRAINING, server, DEVICE=device, KILN_BUNDLES=moved, **NO_COMPILERS)
        == f"0 {bits}"
    )


def test_configure_overrides_the_variables_until_the_first_kernel(kiln):
    kiln.text(["compile", "--request=sgd P=f32 G=P", "--target=cpu", "--exact", "-o", "a:b"])
    kiln.text(["compile", "--request=sgd P=f16 G=P", "--target=cpu", "--exact", "-o", "half"])
    script = """
        import pathlib, kiln, numpy as np, pytest
        with pytest.raises(kiln.ArgumentError, match="did you mean 'cache_dir'"):
            kiln.configure(cachedir="x")
        with pytest.raises(kiln.ArgumentError, match="'record' must be a string, a path or None"):
            kiln.configure(record=False)
        with pytest.raises(kiln.Error, match="cannot open 'gone'"):
            kiln.configure(bundles="gone", compile=False)
        kiln.configure(bundles=[pathlib.Path("a:b"), pathlib.Path("half").read_bytes()])
        kiln.configure(compile="never", record=b"recorded", cache_dir=None, threads=1, log=False)
        sgd = kiln.kernel("sgd")
        for dtype in (np.float32, np.float16):
            p = np.ones(2, dtype)
            sgd(p, p.copy(), lr=0.5)
            print(p)
        with pytest.raises(kiln.CompileError, match="KILN_COMPILE is never"):
            sgd(np.ones(2), np.ones(2), lr=0.5)
        with pytest.raises(kiln.Error, match="must come before the first kernel"):
            kiln.configure(log=True)
    """
    assert run_python(script, kiln.folder, KILN_RECORD=os.devnull) == "[0.5 0.5]\n[0.5 0.5]"
    assert (kiln.folder / "recorded").read_text().count("+ sgd") == 3
