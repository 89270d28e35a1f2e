"""A Hydra command line, and the keywords that it comes to in the Python API."""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue

from tdtrain.cli.overrides import parse
from tdtrain.config import presets
from tdtrain.config.composer import Composer, short_errors
from tdtrain.config.keys import MISSING, TARGET, flatten, unflatten
from tdtrain.config.targets import is_target
from tdtrain.errors import UsageError

TAKE_A_CLASS = (*presets.PARTS, *presets.OWN_CODE, "loss", "logger")
MAY_BE_NULL = ("pretrain", "experiment", "debug", "loss", "callbacks", *presets.OWN_CODE)


class CommandLine:
    """`flags` has Hydra's flags, and `typed` the overrides as they came."""

    def __init__(self, arguments: Sequence[str]) -> None:
        version.setbase("1.3")
        self.flags = _Flags().parse_intermixed_args(arguments)
        self.typed: list[str] = self.flags.overrides
        self.is_sweep = self.flags.multirun or "hydra.mode=MULTIRUN" in self.typed
        self.composer = Composer(self.flags.config_dir, self.flags.config_name, self.flags.config_path)

    @property
    def has_own_files(self) -> bool:
        named = (self.flags.config_dir, self.flags.config_name, self.flags.config_path)
        return any(named) or any("hydra.searchpath" in override for override in self.typed)

    def for_hydra(self, typed: Sequence[str], sweeps: bool = False) -> list[str]:
        """Hydra wants a + on each key that its presets lack, and takes no class for a group's option."""
        loader = self.composer.loader()
        groups = {*presets.GROUPS, *presets.OWN_CODE, *loader.list_groups("")}
        lines, keys = [], []
        for override in parse(typed, sweeps):
            key, line, values = override.key_or_group, str(override.input_line), _values(override)
            name, _, value = line.lstrip("+").partition("=")
            if override.is_hydra_override() or override.is_delete():
                lines.append(line)
            elif key not in groups or isinstance(values[0], dict):
                keys.append((name, value))
            elif key == "mixer" and any(isinstance(option, list) for option in values):
                # Hydra would merge the presets, and leave only the last.
                raise UsageError(
                    f"For mixers by layer write model.mixers={value}; to try each, -m mixer=a,b."
                )
            elif key in TAKE_A_CLASS and any(
                isinstance(option, str) and is_target(option) and option not in loader.get_group_options(key)
                for option in values
            ):
                keys.append((f"{key}.{TARGET}", value))
            elif values == [None] and key in MAY_BE_NULL:
                lines.append(f"~{key}")
            else:
                lines.append(line.lstrip("+") if key in (*presets.GROUPS, *presets.OWN_CODE) else line)
        known: dict[str, Any] = {}
        if sweeps:  # a sweeper names parameters and folders after the keys, so it gets no needless ++
            known = flatten(OmegaConf.to_container(self.composer.compose(lines, RunMode.MULTIRUN)))  # type: ignore[arg-type]
        return lines + [
            f"{'' if key in known and value[:1] != '{' else '++'}{key}={value}" for key, value in keys
        ]

    def keywords(self, lines: Sequence[str], config: DictConfig | None = None) -> dict[str, Any]:
        """Only what the user set: the command line, the user's own config files, and the presets chosen.

        `config` is what Hydra made of `lines`, if it has composed them already.
        """
        config = self.composer.compose([*lines]) if config is None else config
        with short_errors():
            files = list(self.composer.files([*lines], _searchpath(config)))
            overrides, groups = parse(lines), {file.group for file in files}
            typed = {override.key_or_group for override in overrides}
            on_the_line = flatten(
                {
                    override.key_or_group: override.value()
                    for override in overrides
                    if isinstance(override.value(), dict)
                    or override.key_or_group not in {*groups, *MAY_BE_NULL}
                }
            )
            wanted = typed | {group for file in files if not file.is_shipped for group in file.chooses}
            own, chosen = dict[str, Any](), {}
            for file in files:
                if not file.is_shipped or file.group in wanted & {"logger", "callbacks"}:
                    own |= file.keys
                elif file.group in wanted:
                    chosen[file.group] = file.option
                if file.is_shipped and file.group == "task":  # its defaults yield to the user's earlier files
                    for key in own.keys() & file.keys.keys() - on_the_line.keys():
                        OmegaConf.update(config, key, own[key])
            keys = [key for key in own | on_the_line if not key.startswith(("hydra.", "hydra/"))]
            keywords = unflatten({key: _resolved(config, key) for key in keys})
        for group, option in chosen.items():
            section = keywords.get(group) or {}
            if group in ("experiment", "debug"):
                keywords[group] = option
            elif TARGET not in section and (
                "name" not in section or (group in typed and f"{group}.name" not in typed)
            ):
                keywords[group] = section | {"name": option}
        return keywords

    def jobs(self, lines: Sequence[str]) -> list[list[str]] | None:
        """The overrides of each job of a sweep. None if a sweeper has yet to choose the values."""
        columns = []
        for override in parse(lines, sweeps=True):
            override.config_loader = self.composer.loader()  # for glob()
            if not override.is_sweep_override():
                columns.append([str(override.input_line)])
            elif override.is_discrete_sweep():
                key = override.get_key_element()
                columns.append([f"{key}={value}" for value in override.sweep_string_iterator()])
            else:
                return None
        return [list(job) for job in itertools.product(*columns)]


class _Flags(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument("overrides", nargs="*")
        self.add_argument("--cfg", "-c", nargs="?", const="job", choices=["job", "hydra", "all"])
        self.add_argument("--info", "-i", nargs="?", const="all")
        for names in ("--package -p", "--config-dir -cd", "--config-name -cn", "--config-path -cp"):
            self.add_argument(*names.split())
        for names in ("--multirun -m", "--run -r", "--shell-completion -sc", "--resolve", "--hydra-help"):
            self.add_argument(*names.split(), action="store_true")

    def parse_intermixed_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = [*args, ""]  # a bare --cfg must not take the override after it for its value
        pairs = itertools.pairwise(words)
        spelled = ["--cfg=job" if word == "--cfg" and "=" in following else word for word, following in pairs]
        return super().parse_intermixed_args(spelled, namespace)

    def error(self, message: str) -> Any:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See --help.")


def _values(override: Override) -> list[Any]:
    is_listed = override.is_discrete_sweep() and "glob(" not in str(override.input_line)
    values = override.sweep_iterator() if is_listed else [override.value()]
    return [getattr(value, "text", value) for value in values]


def _searchpath(config: DictConfig) -> list[str]:
    """Inside a job, Hydra has moved its own keys out of the config."""
    return list((config.hydra if "hydra" in config else HydraConfig.get()).searchpath)


def _resolved(config: DictConfig, key: str) -> Any:
    try:
        value = OmegaConf.select(config, key, throw_on_missing=True)
    except MissingMandatoryValue:
        return MISSING
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
