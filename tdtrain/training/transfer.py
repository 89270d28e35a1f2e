"""Starting from weights that were trained elsewhere."""

from typing import Any

import torch
from torch import Tensor

from tdtrain.data.description import Description
from tdtrain.errors import UsageError
from tdtrain.training.display import say
from tdtrain.training.folder import RunFolder
from tdtrain.training.predictor import Predictor

Labels = dict[str, list[Any]]
Weights = dict[str, Tensor]


def has_other_labels(description: Description, trained: Description) -> bool:
    labels, known = list(description.labels.items()), list(trained.labels.items())
    return bool(labels and known) and labels != known


def copy_weights(predictor: Predictor, source: RunFolder) -> None:
    """Only the ends may differ: a new task may have other inputs or outputs."""
    own, theirs = predictor.model.state_dict(), source.read_weights()
    description, trained = predictor.description, source.description()
    if has_other_labels(description, trained):
        theirs |= _positions_by_label(own, theirs, description.labels, trained.labels)
        say("The labels differ from init_from's. Known ones keep their positions, and new ones start anew.")
    unfit = {
        name
        for name in own | theirs
        if name not in own or name not in theirs or own[name].shape != theirs[name].shape
    }
    if trained.facts.get("classes") != description.facts.get("classes"):
        unfit.add("head.weight")
    fresh = {name.partition(".")[0] for name in unfit} & {"embed", "head"}
    if inner := sorted(name for name in unfit if name.partition(".")[0] not in fresh):
        raise UsageError(
            f"The weights in init_from={source.path} do not fit this model, first at {inner[0]}. "
            "Leave out model=, mixer= and model.* sizes: they are taken from that run."
        )
    kept = {name: value for name, value in theirs.items() if name.partition(".")[0] not in fresh}
    predictor.model.to(theirs["head.weight"].dtype).load_state_dict(kept, strict=False)
    if fresh:
        say(f"This task has other inputs or outputs, so these start anew: {', '.join(sorted(fresh))}.")


def _positions_by_label(own: Weights, theirs: Weights, labels: Labels, known: Labels) -> Weights:
    """The fresh tables, one for each axis or one for all, with the trained rows of the known labels."""
    tables = {name: own[name] for name in own if name.startswith("positions.tables.") and name in theirs}
    groups = [[axis] for axis in labels] if len(tables) == len(labels) else [list(labels)]
    for (name, fresh), axes in zip(tables.items(), groups, strict=False):
        sizes = [[len(each.get(axis, ())) for axis in axes] for each in (labels, known)]
        shapes = [list(table.shape[:-1]) for table in (fresh, theirs[name])]
        if shapes == sizes and list(labels) == list(known):  # with patches, a row has no one label
            places = torch.meshgrid(*(_places(labels[axis], known[axis]) for axis in axes), indexing="ij")
            is_new = torch.stack(places).lt(0).any(0).unsqueeze(-1)
            tables[name] = torch.where(is_new, fresh, theirs[name][places])
    return tables


def _places(labels: list[Any], known: list[Any]) -> Tensor:
    """Each label's place among `known`, or -1."""
    place = {label: i for i, label in enumerate(known)}
    return torch.tensor([place.get(label, -1) for label in labels])
