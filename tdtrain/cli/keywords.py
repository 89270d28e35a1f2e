"""The arguments of `compare` and `cost` as keywords. Hydra composes them, and runs no job."""

from typing import Any

from tdtrain.cli.command_line import CommandLine
from tdtrain.cli.overrides import parse
from tdtrain.config.keys import TARGET, flatten, unflatten
from tdtrain.errors import UsageError

UNUSED_FLAGS = {"--cfg", "-c", "--info", "-i", "--resolve", "--package", "-sc"}


def keywords_of(command: str, arguments: list[str]) -> dict[str, Any]:
    """Those of `train`, with the command's own among them."""
    is_compare = command == "compare"
    if taken := (UNUSED_FLAGS | (set() if is_compare else {"-m", "--multirun"})) & set(arguments):
        raise UsageError(f"{command} does not take {taken.pop()}. Name the models with candidates=[...].")
    if is_compare and (studies := [word for word in arguments if word.lstrip("+").startswith("study=")]):
        others = [word for word in arguments if word not in studies]  # its keys are compare's, not Hydra's
        return keywords_of(command, others) | {"study": studies[-1].partition("=")[2]}
    line = CommandLine(arguments)
    overrides = parse(line.typed, line.flags.multirun)
    for key in {override.key_or_group for override in overrides if override.is_hydra_override()}:
        if key != "hydra.searchpath" and not (is_compare and key in ("hydra.run.dir", "hydra.sweep.dir")):
            raise UsageError(
                f"{command} starts no Hydra job, so {key} has no effect. For a cluster, use launcher=slurm."
            )
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    return _of_study(line, swept) if swept else _of_one(line, line.typed)


def _of_one(line: CommandLine, arguments: list[str]) -> dict[str, Any]:
    typed, lines = {override.key_or_group for override in parse(arguments)}, line.for_hydra(arguments)
    keywords = line.keywords(lines, config := line.composer.compose(lines))
    for kind in ("run", "sweep"):
        if f"hydra.{kind}.dir" in typed and not keywords.get("out"):
            keywords["out"] = config.hydra[kind].dir
    for side in {"model", "mixer"} - typed:  # the candidates take the place of an experiment's choice
        if f"{side}.name" not in typed:
            (keywords.get(side) or {}).pop("name", None)
    return keywords


def _of_study(line: CommandLine, swept: set[str]) -> dict[str, Any]:
    """What differs between the combinations is the sweep, so a key that is interpolated from one is too."""
    if (jobs := line.jobs(line.typed)) is None:
        raise UsageError(f"A study takes a list of values, such as {min(swept)}=a,b or range(1,5).")
    settings = [flatten(_of_one(line, job)) for job in jobs]
    keys = list(dict.fromkeys(key for setting in settings for key in setting))
    varied = [
        key for key in keys if key in swept or len({repr(setting.get(key)) for setting in settings}) > 1
    ]

    def as_typed(key: str) -> str:
        group = key.removesuffix(".name").removesuffix(f".{TARGET}")
        return group if group in swept else key

    sweep = [{as_typed(key): setting[key] for key in varied if key in setting} for setting in settings]
    shared = {key: value for key, value in settings[0].items() if key not in varied}
    return unflatten(shared) | {"sweep": sweep}
