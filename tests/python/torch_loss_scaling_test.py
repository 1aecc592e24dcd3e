"""The drop-ins under torch's GradScaler, and under the frameworks that wrap it."""

import copy
import math

import pytest
import torch
from helpers import run_python
from training import assert_same, contents, give_gradients, parameters_of, started, train, weights

from kiln.torch import AdamW, AdamW8bit, AdamWScheduleFree, Lion, Lion8bit

every = pytest.mark.parametrize("kind", [AdamW, Lion, AdamWScheduleFree, AdamW8bit, Lion8bit])


class Proxy:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


def scaler_on(device):
    scaler = torch.amp.GradScaler(device)
    scaler.scale(torch.ones((), device=device))
    return scaler


@every
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scaler_unscales_once_and_skips_everything(kind, fused, unscales_first, device):
    def start(**options):
        size = {"min_8bit_size": 256} if kind in (AdamW8bit, Lion8bit) else {}
        groups = [{"params": [p]} for p in weights(device)]
        return started(kind(groups, weight_decay=0.1, **size, **options))

    optimizer, scaler = start(fused=fused), scaler_on(device)
    assert not optimizer.step_was_skipped
    for step, overflows in ((0, False), (7, True), (1, False)):
        give_gradients(optimizer, step)
        if overflows:
            parameters_of(optimizer)[-1].grad.fill_(math.inf)
        unscaled = [p.grad for p in parameters_of(optimizer)]
        for p in parameters_of(optimizer):
            p.grad = scaler.scale(p.grad)
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert_same([p.grad for p in parameters_of(optimizer)], unscaled)
        optimizer.zero_grad()
        assert optimizer.step_was_skipped == overflows
    assert_same(contents(optimizer), contents(train(start(), range(2))))
    assert scaler.get_scale() == 32768


@pytest.mark.parametrize("kind", [AdamW, Lion, AdamW8bit, Lion8bit])
def test_an_overflow_is_skipped_behind_a_proxy(kind, device):
    p = torch.zeros(4, device=device, requires_grad=True)
    proxy, scaler = Proxy(kind([p], lr=0.1, weight_decay=0)), scaler_on(device)
    for step in range(5):
        proxy.zero_grad()
        scaler.scale(p.sum() * (math.inf if step == 1 else 1)).backward()
        scaler.step(proxy)
        scaler.update()
        assert proxy.step_was_skipped == (step == 1)
    torch.testing.assert_close(p.detach(), torch.full_like(p, -0.4))


@every
def test_a_fused_optimizer_and_its_copy_take_scaled_float16_gradients(kind, device):
    def start():
        return started(kind(weights(device, torch.float16), fused=True))

    optimizer, scaler = copy.deepcopy(start()), torch.amp.GradScaler(device, init_scale=256)
    give_gradients(optimizer, 0)
    for p in parameters_of(optimizer):
        p.grad = scaler.scale(p.grad).half()
    scaler.step(optimizer)
    assert_same(contents(optimizer), contents(train(start(), [0])))


@pytest.mark.parametrize("kind", [AdamW, Lion])
def test_a_fused_scaled_step_never_waits_for_the_gpu(kind, gpu):
    optimizer = kind(weights(gpu), lr=torch.tensor(0.125, device=gpu), fused=True)
    scaler = torch.amp.GradScaler(gpu, init_scale=1)
    scaler.scale(torch.ones((), device=gpu))
    give_gradients(optimizer, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scaler.step(optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(contents(optimizer), contents(train(kind(weights(gpu), lr=0.125), [0])))


def test_accelerate_and_lightning_skip_an_overflow_and_clip_as_with_torchs_adamw(tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("lightning")
    script = """
        import accelerate, lightning, torch, kiln.torch
        from accelerate.optimizer import AcceleratedOptimizer
        from lightning.pytorch.plugins import MixedPrecision

        GRADIENTS = torch.tensor([[3.0, 1], [torch.inf, 1], [0.1, 0.2], [-5, 9]])

        def under_accelerate(kind):
            accelerate.Accelerator(cpu=True)
            p, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu")
            optimizer, skips = AcceleratedOptimizer(kind([p], lr=0.1), scaler=scaler), []
            for gradient in GRADIENTS:
                optimizer.zero_grad()
                scaler.scale(p @ gradient).backward()
                optimizer.step()
                skips.append(optimizer.step_was_skipped)
            assert skips == [False, True, False, False]
            return p

        def under_lightning(kind):
            class Model(lightning.LightningModule):
                def training_step(self, gradient):
                    return (self.p * gradient).sum()

                def configure_optimizers(self):
                    return kind(self.parameters(), lr=0.1)

                def on_train_batch_end(self, outputs, batch, index):
                    if isinstance(self.optimizers(), kiln.torch.AdamW):
                        assert self.optimizers().step_was_skipped == (index == 1)

            model = Model()
            model.p = torch.nn.Parameter(torch.zeros(2))
            lightning.Trainer(
                accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False,
                enable_model_summary=False, enable_checkpointing=False, gradient_clip_val=1,
                plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
            ).fit(model, torch.utils.data.DataLoader(GRADIENTS))
            return model.p

        for run in (under_accelerate, under_lightning):
            torch.testing.assert_close(run(kiln.torch.AdamW), run(torch.optim.AdamW))
        print("same")
    """
    assert run_python(script, tmp_path) == "same"
