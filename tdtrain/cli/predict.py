"""`tdtrain predict`."""

from functools import cache
from pathlib import Path

from torch import Tensor

from tdtrain.cli.overrides import own_keys
from tdtrain.cli.stored import StoredRun
from tdtrain.lattice.geometry import Lattice
from tdtrain.training.display import say
from tdtrain.training.predictor import Predictor


def main(arguments: list[str]) -> None:
    keys = own_keys(
        arguments, ["run", "input", "output"], {"device": "auto", "trust_code": False}, prefix="task."
    )
    run = StoredRun(keys)
    trained, output = run.description.lattice, run.output(keys["output"], keys["input"])
    kind, options = run.task({key.removeprefix("task."): value for key, value in keys.items() if "." in key})

    @cache
    def model_for(shape: tuple[int, ...]) -> Predictor:
        return run.model(None if shape == trained.shape else Lattice(shape, time=trained.time))

    def forward(x: Tensor, present: Tensor | None) -> Tensor:
        return model_for(tuple(x.shape[1 + trained.time : -1])).infer(x, present)

    kind.predict_file(run.description, options, forward, Path(keys["input"]).expanduser(), output)
    say(f"Wrote {output}")
