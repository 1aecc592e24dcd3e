"""distilgpt2 under transformers' Trainer on the CPU, as `from_pretrained` gives it."""

import shutil

import pytest
import torch
from support.manual import blocks

import kiln.torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

MODEL = "distilbert/distilgpt2"
# "The kiln was still warm."
TOKENS = torch.tensor([464, 8769, 77, 373, 991, 5814, 13])
DROP_INS = ["AdamW", "Lion", "AdamWScheduleFree", "AdamW8bit", "Lion8bit"]


def pretrained():
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def the_manuals_optimizer(model):
    names = {"model": model}
    exec(blocks("optimizers", "python")[0][1], names)
    return names["optimizer"]


@torch.no_grad()
def loss_of(model):
    return model.eval()(TOKENS[None], labels=TOKENS[None]).loss.item()


def fine_tuned(make_optimizer, folder, steps, saved_step, resume_from=None):
    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == saved_step

    model = pretrained()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=1,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": TOKENS, "labels": TOKENS}] * steps,
        optimizers=(make_optimizer(model), None),
        callbacks=[SaveOnce],
    ).train(resume_from)
    return model


def check_it_learns_and_resumes(make_optimizer, folder, steps, saved_step):
    try:
        whole = fine_tuned(make_optimizer, folder, steps, saved_step)
        checkpoint = str(folder / f"checkpoint-{saved_step}")
        resumed = fine_tuned(make_optimizer, folder, steps, saved_step, checkpoint)
    finally:
        # pytest keeps the folders of recent runs, and a checkpoint takes a gigabyte.
        shutil.rmtree(folder)
    assert loss_of(whole) < loss_of(pretrained()) - 1e-3
    assert all(map(torch.equal, resumed.parameters(), whole.parameters()))


@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_fine_tunes_and_resumes_to_the_bit(name, tmp_path):
    kind = getattr(kiln.torch, name)
    check_it_learns_and_resumes(lambda model: kind(model.parameters(), lr=1e-4), tmp_path, 2, 1)


def test_the_manuals_rule_fine_tunes_and_resumes_to_the_bit(tmp_path):
    """It accumulates four gradients, and its first rate is 0, so only the eighth call moves."""
    check_it_learns_and_resumes(the_manuals_optimizer, tmp_path, 8, 7)
