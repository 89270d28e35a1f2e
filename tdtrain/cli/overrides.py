"""Arguments in Hydra's grammar, and the keywords that they give to the Python API."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from tdtrain.config import presets
from tdtrain.config.keys import TARGET, flatten, unflatten
from tdtrain.config.overrides import quote
from tdtrain.config.targets import is_target
from tdtrain.errors import UsageError, require_choice

SHIPPED = "pkg://tdtrain.conf"
PATH_KEYS = ("out", "run", "input", "output", "init_from", "task.path", "task.test_path", "model.pretrained")
NAME_KEYS = (
    *("task.time", "task.axes", "task.target", "task.names", "model.order"),
    *("task.covariates", "task.future_covariates", "task.static_covariates"),
)
_PARSER = OverridesParser.create()


def parse(arguments: Sequence[str], sweeps: bool = False) -> list[Override]:
    overrides = []
    for argument in arguments:
        try:
            overrides.append(override := _PARSER.parse_override(_quoted(argument, sweeps)))
        except HydraException:
            raise UsageError(
                f"Cannot read the argument {argument!r}. Write key=value with no spaces round =, a list as "
                f"key=[a,b], and text with special characters as \"key='text'\"."
            ) from None
        if override.is_sweep_override() and not sweeps:
            raise UsageError(
                f"{argument} has several values. For a list write {override.key_or_group}=[a,b]; "
                "to run once with each, add -m."
            )
    return overrides


def own_keys(
    arguments: Sequence[str], required: Sequence[str], optional: dict[str, Any], group: str | None = None
) -> dict[str, Any]:
    """A small command's arguments. Those of `group` come as a dict under its name."""
    values = dict(optional)
    for override in parse(arguments):
        key = override.key_or_group
        if not key.startswith(f"{group}."):
            require_choice("key", key, [*required, *optional])
        values[key] = override.value()
        if isinstance(optional.get(key), bool) and not isinstance(values[key], bool):
            raise UsageError(f"{key} is true or false, not {values[key]!r}.")
    if missing := [f"{key}=..." for key in required if values.get(key) in (None, "")]:
        raise UsageError(f"This command needs {' and '.join(missing)}")
    return unflatten(values)


class _File(NamedTuple):
    group: str
    option: str
    is_shipped: bool
    keys: dict[str, Any]
    chooses: list[str]
    """The groups in its defaults list."""


class Composer:
    """Hydra's config loader over the shipped presets and the user's own folders."""

    def __init__(
        self, config_dir: str | None = None, config_name: str | None = None, config_path: str | None = None
    ) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise UsageError(f"--config-dir needs a folder, not {config_dir}.")
        self.arguments = config_dir and str(Path(config_dir).resolve()), config_name, config_path
        self.name = config_name or "train"
        version.setbase("1.3")
        setup_globals()
        search = create_config_search_path(config_path or SHIPPED)
        if config_dir:
            search.prepend("command-line", f"file://{self.arguments[0]}", SearchPathQuery(provider="schema"))
        self.loader = ConfigLoaderImpl(search)

    def for_hydra(self, overrides: list[Override]) -> list[str]:
        """Hydra wants a + on each key that its presets lack, and takes no class for a group's option."""
        groups = {*presets.GROUPS, *self.loader.list_groups("")}
        lines, keys = [], []
        for override in overrides:
            key, line = override.key_or_group, str(override.input_line)
            values = (
                [*override.sweep_iterator()]
                if override.is_discrete_sweep() and "glob(" not in line
                else [override.value()]
            )
            values = [getattr(each, "text", each) for each in values]
            if override.is_hydra_override() or override.is_delete():
                lines.append(line)
            elif (
                key in groups
                and key in (*presets.PARTS, "loss", "logger")
                and any(
                    isinstance(each, str) and is_target(each) and not self._has(key, each) for each in values
                )
            ):
                keys.append((f"{key}.{TARGET}", line.partition("=")[2]))
            elif key in groups and not isinstance(values[0], dict):
                lines.append(line.lstrip("+") if key in presets.GROUPS else line)
                if values == [None] and key in ("experiment", "debug", "loss", "callbacks"):
                    lines[-1] = f"~{key}"
            else:
                keys.append((line.partition("=")[0].lstrip("+"), line.partition("=")[2]))
        known = flatten(OmegaConf.to_container(self.compose(lines, RunMode.MULTIRUN)))  # type: ignore[arg-type]
        typed = [
            f"{'' if key in known and not value.startswith('{') else '++'}{key}={value}"
            for key, value in keys
        ]
        return lines + typed

    def compose(self, lines: list[str], mode: RunMode = RunMode.RUN) -> Any:
        with short_errors():
            return self.loader.load_configuration(self.name, lines, mode)

    def keywords(self, lines: list[str], config: Any) -> dict[str, Any]:
        """Only what the user set: the command line, the user's own config files, and the presets chosen."""
        typed = {each.key_or_group for each in _PARSER.parse_overrides(lines)}
        with short_errors():
            listed = self.loader.compute_defaults_list(self.name, lines, RunMode.RUN)
            files = list(self._files(lines, listed.defaults))
            on_the_line = flatten({each.key_or_group: each.value() for each in listed.config_overrides})
            in_own_files = {group for file in files if not file.is_shipped for group in file.chooses}
            own: dict[str, Any] = {}
            chosen = {}
            for file in files:
                is_chosen = file.group in typed | in_own_files
                if not file.is_shipped or (is_chosen and file.group in ("logger", "callbacks")):
                    own |= file.keys
                elif is_chosen and file.group:
                    chosen[file.group] = file.option
                if file.is_shipped and file.group == "task":  # its defaults yield to the user's earlier files
                    for key in own.keys() & file.keys.keys() - on_the_line.keys():
                        OmegaConf.update(config, key, own[key])
            keys = [key for key in own | on_the_line if key.partition(".")[0] not in ("hydra", "defaults")]
            keywords = unflatten({key: _resolved(config, key) for key in keys})
        for group, option in chosen.items():
            section = keywords.get(group, {})
            if group in ("experiment", "debug"):
                keywords[group] = option
            elif TARGET not in section and (
                "name" not in section or (group in typed and f"{group}.name" not in typed)
            ):
                keywords[group] = section | {"name": option}
        return keywords

    def _files(self, lines: list[str], defaults: list[Any]) -> Iterator[_File]:
        _, repository = self.loader._parse_overrides_and_create_caching_repo(self.name, lines)
        for each in defaults:
            if not each.package.startswith("hydra"):
                file: Any = repository.load_config(each.config_path)
                group, _, option = each.config_path.rpartition("/")
                values: Any = OmegaConf.to_container(file.config)
                yield _File(
                    group,
                    option,
                    file.path == SHIPPED,
                    flatten(values, f"{each.package}." * bool(each.package)),
                    [
                        entry.group.lstrip("/")
                        for entry in file.defaults_list or ()
                        if hasattr(entry, "group")
                    ],
                )

    def _has(self, group: str, option: str) -> bool:
        return option in self.loader.get_group_options(group)


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if error.options:
            require_choice(group, name, error.options)
        raise UsageError(f"There is no config {error.missing_cfg_file}.") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError("\n".join(str(error).strip().splitlines()[:2])) from None


def _resolved(config: Any, key: str) -> Any:
    try:
        value = OmegaConf.select(config, key, throw_on_missing=True)
    except MissingMandatoryValue:
        return "???"
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _quoted(argument: str, sweeps: bool) -> str:
    """Paths and column names hold brackets, commas and letters that Hydra's grammar wants in quotes."""
    key, _, value = argument.partition("=")
    name = key.lstrip("+")
    if not value or value == "null" or "${" in value or re.match(r"""\[?\s*['"]""", value):
        return argument
    if name in PATH_KEYS or (".py" in value and not value.startswith(("[", "{"))):
        is_one = not sweeps or Path(value).expanduser().exists()
        return f"{key}={','.join(map(quote, [value] if is_one else value.split(',')))}"
    if (
        name in (*NAME_KEYS, "candidates")
        and value.startswith("[")
        and value.endswith("]")
        and "],[" not in value
    ):
        return f"{key}=[{','.join(quote(item.strip()) for item in value[1:-1].split(',') if item.strip())}]"
    if (
        name in NAME_KEYS
        and not value.startswith("[")
        and "," not in value
        and value not in ("true", "false")
    ):
        return f"{key}={quote(value)}"
    return argument
