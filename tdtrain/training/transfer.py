"""Starting from weights that were trained elsewhere."""

from tdtrain.errors import UsageError
from tdtrain.training.display import say
from tdtrain.training.folder import RunFolder
from tdtrain.training.predictor import Predictor


def copy_weights(predictor: Predictor, source: RunFolder) -> None:
    """Only the ends may differ: a new task may have other inputs or outputs."""
    own, theirs = predictor.model.state_dict(), source.read_weights()
    unfit = {
        name
        for name in own | theirs
        if name not in own or name not in theirs or own[name].shape != theirs[name].shape
    }
    if source.description().facts.get("classes") != predictor.description.facts.get("classes"):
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
