"""Short runs of a torch optimizer on made-up gradients."""

import copy
import io

import torch


def weights(device="cpu", dtype=torch.float32):
    random = torch.Generator().manual_seed(1)
    tensors = [torch.randn(shape, generator=random) for shape in [(33, 65), (257,), ()]]
    return [torch.nn.Parameter(tensor.to(device, dtype)) for tensor in tensors]


def parameters_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, step):
    random = torch.Generator().manual_seed(100 + step)
    for p in parameters_of(optimizer):
        p.grad = torch.randn(p.shape, generator=random).to(p)


def train(optimizer, steps):
    for step in steps:
        give_gradients(optimizer, step)
        optimizer.step()
    return optimizer


def contents(optimizer):
    """Copies of every weight and all state."""
    return [
        {
            name: x.detach().to("cpu", copy=True)
            for name, x in {"p": p, **optimizer.state[p]}.items()
        }
        for p in parameters_of(optimizer)
    ]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def resumed(source, optimizer_type, **options):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    optimizer = optimizer_type(copy.deepcopy(parameters_of(source)), **options)
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    return optimizer


def started(optimizer):
    """Ready to step, which a schedule-free optimizer is only in training mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer
