"""`kiln run lion` on the real weights of GPT-2."""

import functools

import pytest

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

from safetensors import safe_open  # noqa: E402


@functools.cache
def download():
    """The checkpoint's path, or the reason that there is none."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("openai-community/gpt2", "model.safetensors"), None
    except Exception as error:  # The hub's client and its HTTP library share no narrower type.
        return None, type(error).__name__


def test_a_step_on_gpt2_has_the_bits_of_lion_pytorch(kiln, device):
    lion_pytorch = pytest.importorskip("lion_pytorch")
    checkpoint, reason = download()
    if checkpoint is None:
        pytest.skip(f"openai-community/gpt2 cannot be downloaded: {reason}")

    model = safetensors_torch.load_file(checkpoint)
    weights = {name: tensor for name, tensor in model.items() if not name.endswith(".attn.bias")}
    assert (len(model), len(weights)) == (160, 148)
    random = torch.Generator().manual_seed(0)
    for weight in weights.values():
        weight.grad = torch.empty_like(weight).uniform_(-0.01, 0.01, generator=random)
    gradients, updated = kiln.folder / "gradients.safetensors", kiln.folder / "updated.safetensors"
    safetensors_torch.save_file({name: weight.grad for name, weight in weights.items()}, gradients)

    (kiln.folder / "gpt2.safetensors").symlink_to(checkpoint)
    report = kiln.run(
        f"lion p=gpt2.safetensors g={gradients.name} m=[p]:0 lr=1e-4 weight_decay=0.1 "
        f"--exclude *.attn.bias --output p={updated.name}",
        device=device,
    )
    lion_pytorch.Lion(weights.values(), lr=1e-4, weight_decay=0.1).step()

    assert (report["compiles"], report["launches"]) == (1, 1)
    with safe_open(updated, "pt") as file:
        assert file.metadata() == {"format": "pt"}
        assert set(file.keys()) == set(model)
        for name, expected in model.items():
            bits = file.get_tensor(name).view(torch.int32)
            assert torch.equal(bits, expected.view(torch.int32)), name
    # pytest keeps the folders of recent runs, and these two files take a gigabyte.
    gradients.unlink()
    updated.unlink()
