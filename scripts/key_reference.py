"""Writes docs/keys.md: each key with its default from `conf/`, and its meaning from a docstring."""

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tdtrain import tasks
from tdtrain.comparison.planning import Budget, Options
from tdtrain.compose import COMPOSITIONS
from tdtrain.config import presets, schema
from tdtrain.config.architecture import RIVALS
from tdtrain.config.meanings import by_meaning, meanings, own_keys
from tdtrain.mixers import MIXERS

PAGE = Path(__file__).parent.parent / "docs" / "keys.md"
INTRODUCTION = """# Keys

<!-- `make docs` writes this page from conf/ and the docstrings. -->

On the command line a key is `model.d_model=64`, and in Python `model={"d_model": 64}`. A task may bring other
defaults for the model, optimiser and steps, and some
[follow the data](tasks.md#defaults-that-follow-the-data). `tdtrain train --cfg`
prints a command's own values, and a run's `config.yaml` has those that it used.
"""
FIT_TIME = {
    "fit_time": "with `trainer.max_time`, let the clock shape the schedule; `false` makes it a plain cut."
}


def table(prefix: str, defaults: Mapping[str, Any], described: Mapping[str, str]) -> Iterator[str]:
    if defaults:
        yield "| Key | Default | Meaning |\n|---|---|---|"
        for keys, meaning in by_meaning(defaults, described):
            names = ", ".join(f"`{prefix}{key}`" for key in keys)
            values = ", ".join("required" if value == "???" else f"`{value}`" for value in keys.values())
            yield f"| {names} | {values} | {meaning} |"
        yield ""


def choices(group: str) -> Iterator[str]:
    yield f"| `{group}=` | |\n|---|---|"
    yield from (f"| `{name}` | {text} |" for name, text in presets.choices(group).items())
    yield ""


def lines() -> Iterator[str]:
    usual = presets.defaults({"task": None, "model": None})
    yield INTRODUCTION
    yield "## The run\n"
    yield from table("", {key: usual[key] for key in meanings(schema.Config)}, meanings(schema.Config))
    yield from table("checkpoint.", usual["checkpoint"], meanings(schema.CheckpointConfig))
    yield from table("early_stopping.", usual["early_stopping"], meanings(schema.EarlyStoppingConfig))

    yield "## model\n"
    yield from choices("model")
    shared = {key: value for key, value in usual["model"].items() if key not in ("name", "join_time", "scan")}
    yield from table(
        "model.", shared | {"composition": "flatten", "pretrained": None}, meanings(schema.ModelConfig)
    )
    for name, kind in (COMPOSITIONS | RIVALS).items():
        if keys := {key: value for key, value in own_keys("model", name).items() if key != "composition"}:
            yield f"### model={name}\n"
            yield from table("model.", keys, meanings(kind))

    yield "## mixer\n"
    yield from choices("mixer")
    for name, mixer in MIXERS.items():
        if keys := own_keys("mixer", name):
            yield f"### mixer={name}\n"
            yield from table("mixer.", keys, meanings(mixer))

    yield "## optim and scheduler\n"
    yield from choices("optim")
    yield from table("optim.", own_keys("optim", "adamw"), meanings(schema.BuiltInOptimConfig))
    yield "`optim=muon` also has:\n"
    yield from table(
        "optim.", {"adamw_scale": own_keys("optim", "muon")["adamw_scale"]}, meanings(schema.MuonConfig)
    )
    yield from choices("scheduler")
    yield from table("scheduler.", own_keys("scheduler", "cosine"), FIT_TIME)

    yield "## trainer\n"
    yield from choices("trainer")
    yield inspect.cleandoc(str(schema.TrainerConfig.__doc__)).splitlines()[0] + "\n"
    yield from table("trainer.", usual["trainer"], meanings(schema.TrainerConfig))

    yield "## logger\n"
    yield from choices("logger")
    wandb = {
        key: value for key, value in presets.preset("logger", "wandb")["logger"].items() if key != "kind"
    }
    yield from table("logger.", wandb, meanings(schema.WandbConfig))

    yield "## pretrain\n"
    yield from choices("pretrain")
    yield from table("pretrain.", own_keys("pretrain", "masked"), meanings(schema.PretrainConfig))

    yield "## Other groups\n"
    for group in ("loss", "callbacks", "debug", "experiment"):
        yield from choices(group)

    yield "## compare\n\nBeside [`candidates`](comparing.md#candidates), and every key of `train`.\n"
    yield from table("", Options().model_dump(exclude={"budget"}), meanings(Options))
    yield from table("budget.", Budget().model_dump(), meanings(Budget))

    yield from choices("study")

    yield "## task\n"
    for name, text in presets.choices("task").items():
        yield f"### task={name}\n\n{text}\n"
        yield from table("task.", own_keys("task", name), meanings(getattr(tasks, name.capitalize())))


def page() -> str:
    return "\n".join(lines())


if __name__ == "__main__":
    PAGE.write_text(page())
