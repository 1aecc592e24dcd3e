"""Trainer builds Kiln's optimizers from their names."""

import pickle

import pytest
import torch
from helpers import refused

import kiln.torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
tiny = pytest.importorskip("architectures")

NAMES = {
    "kiln_adamw": kiln.torch.AdamW,
    "kiln_adamw_8bit": kiln.torch.AdamW8bit,
    "kiln_lion": kiln.torch.Lion,
    "kiln_lion_8bit": kiln.torch.Lion8bit,
    "kiln_schedule_free_adamw": kiln.torch.AdamWScheduleFree,
}


def trainer_of(folder, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny.tiny_config("llama"))
    quiet = {"save_strategy": "no", "use_cpu": True, "report_to": [], "disable_tqdm": True}
    rates = {"learning_rate": 1e-2, "weight_decay": 0.1, "adam_beta2": 0.9}
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=4, **quiet, **rates, **settings
    )
    tokens = torch.arange(9)
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    return transformers.Trainer(model, arguments, train_dataset=data)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_gives_its_optimizer_and_trains(name, tmp_path):
    trainer, tokens = trainer_of(tmp_path, optim=name), torch.arange(9)[None]
    before = trainer.model(tokens, labels=tokens).loss
    trainer.train()
    assert type(trainer.optimizer.optimizer) is NAMES[name]
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [0.1, 0]
    assert trainer.model(tokens, labels=tokens).loss < before - 1
    assert pickle.loads(pickle.dumps(trainer.args)).optim == name


def test_kiln_adamw_takes_the_steps_of_adamw_torch(tmp_path):
    trainers = [trainer_of(tmp_path, optim=name) for name in ("kiln_adamw", "adamw_torch")]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(x.model.state_dict() for x in trainers), rtol=1e-3, atol=1e-4)


def test_a_command_line_may_name_an_optimizer(tmp_path, capsys):
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    line = ["--output_dir", str(tmp_path), "--use_cpu", "--optim"]
    for name in (*NAMES, "adafactor"):
        assert parser.parse_args_into_dataclasses([*line, name])[0].optim == name
    with pytest.raises(SystemExit):
        parser.parse_args_into_dataclasses([*line, "kiln_adam"])
    assert "invalid choice: 'kiln_adam'" in capsys.readouterr().err


def test_optim_args_set_the_options_and_mistakes_are_named(tmp_path):
    def group(text):
        trainer = trainer_of(tmp_path, optim="kiln_adamw", optim_args=text)
        trainer.create_optimizer()
        return trainer.optimizer.param_groups[0]

    found = group("stochastic_rounding=true, state_dtype=torch.bfloat16,seed=3")
    assert (found["stochastic_rounding"], found["seed"]) == (True, 3)
    assert "bfloat16" in str(found["state_dtype"])
    with refused("optim_args: kiln_adamw has no option 'rounding'"):
        group("rounding=True")
    with refused("optim_args: 'seed' must be a number, a bool or a dtype, but is 'one'"):
        group("seed=one")
    with refused("optim: Kiln has no 'kiln_adam'; it has kiln_adamw, kiln_adamw_8bit"):
        trainer_of(tmp_path, optim="kiln_adam")
    assert trainer_of(tmp_path).args.set_optimizer("kiln_lion").optim == "kiln_lion"
