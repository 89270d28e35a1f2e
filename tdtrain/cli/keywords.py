"""The arguments of `compare` and `cost` as keywords. Hydra composes them, and runs no job."""

from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override

from tdtrain.cli.overrides import Composer, parse
from tdtrain.cli.train import hydra_flags
from tdtrain.config.keys import TARGET, flatten, unflatten
from tdtrain.errors import UsageError

UNUSED_FLAGS = {"--cfg", "-c", "--info", "-i", "--resolve", "--package", "-sc"}


def keywords_of(command: str, arguments: list[str]) -> dict[str, Any]:
    """Those of `train`, with the command's own among them."""
    is_compare = command == "compare"
    if taken := (UNUSED_FLAGS | (set() if is_compare else {"-m", "--multirun"})) & set(arguments):
        raise UsageError(f"{command} does not take {taken.pop()}. Name the models with candidates=[...].")
    flags = hydra_flags(arguments)
    overrides = parse(flags.overrides, sweeps=flags.multirun)
    composer = Composer(flags.config_dir, flags.config_name, flags.config_path)
    for key in {each.key_or_group for each in overrides if each.key_or_group.startswith("hydra")}:
        if key != "hydra.searchpath" and not (is_compare and key in ("hydra.run.dir", "hydra.sweep.dir")):
            raise UsageError(
                f"{command} starts no Hydra job, so {key} has no effect. For a cluster, use launcher=slurm."
            )
    if any(each.is_sweep_override() for each in overrides):
        return _of_study(composer, overrides)
    return _of_one(composer, overrides)


def _of_one(composer: Composer, overrides: list[Override]) -> dict[str, Any]:
    typed, lines = {each.key_or_group for each in overrides}, composer.for_hydra(overrides)
    keywords = composer.keywords(lines, config := composer.compose(lines))
    for kind in ("run", "sweep"):
        if f"hydra.{kind}.dir" in typed and not keywords.get("out"):
            keywords["out"] = config.hydra[kind].dir
    for side in {"model", "mixer"} - typed:  # the candidates take the place of an experiment's choice
        if f"{side}.name" not in typed:
            keywords.get(side, {}).pop("name", None)
    return keywords


def _of_study(composer: Composer, overrides: list[Override]) -> dict[str, Any]:
    """What differs between the combinations is the sweep, so a key that is interpolated from one is too."""
    for each in overrides:
        each.config_loader = composer.loader  # for glob()
        if each.is_sweep_override() and not each.is_discrete_sweep():
            raise UsageError(
                f"A study takes a list of values, such as {each.key_or_group}=a,b or range(1,5)."
            )
    (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    settings = [flatten(_of_one(composer, parse(job))) for job in jobs]
    keys = list(dict.fromkeys(key for each in settings for key in each))
    typed = {each.key_or_group for each in overrides if each.is_sweep_override()}
    varied = [key for key in keys if key in typed or len({repr(each.get(key)) for each in settings}) > 1]

    def as_typed(key: str) -> str:
        group = key.removesuffix(".name").removesuffix(f".{TARGET}")
        return group if group in typed else key

    sweep = [{as_typed(key): each[key] for key in varied if key in each} for each in settings]
    return unflatten({key: each for key, each in settings[0].items() if key not in varied}) | {"sweep": sweep}
