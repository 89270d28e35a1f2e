"""Hydra composes the presets, for Python and the command line alike.

It is used through its config loader, since `hydra.compose` refuses to run inside a user's own Hydra app.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tdtrain.config.keys import flatten
from tdtrain.errors import UsageError, require_choice

SHIPPED = "pkg://tdtrain.conf"


class ConfigFile(NamedTuple):
    group: str
    option: str
    is_shipped: bool
    keys: dict[str, Any]
    """Dotted, from the top of the config."""
    chooses: list[str]
    """The groups in its defaults list."""


class Composer:
    """Over the shipped presets and the user's own folders. The arguments are Hydra's flags of those names."""

    def __init__(
        self, config_dir: str | None = None, config_name: str | None = None, config_path: str | None = None
    ) -> None:
        if config_dir is not None and not Path(config_dir).is_dir():
            raise UsageError(f"--config-dir needs a folder, not {config_dir}.")
        self.config_dir = config_dir and str(Path(config_dir).resolve())
        self.config_name, self.config_path = config_name or "train", config_path or SHIPPED

    def loader(self, searchpath: Sequence[str] = ()) -> ConfigLoader:
        setup_globals()
        search, last = create_config_search_path(self.config_path), SearchPathQuery(provider="schema")
        for path in (f"file://{self.config_dir}", *searchpath) if self.config_dir else searchpath:
            search.prepend("command-line", path, last)
        return ConfigLoaderImpl(search)

    def compose(self, overrides: list[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        with short_errors():
            return self.loader().load_configuration(self.config_name, overrides, mode)

    def files(self, overrides: list[str], searchpath: Sequence[str]) -> Iterator[ConfigFile]:
        """Those that are merged, in order, but for Hydra's own."""
        loader = self.loader(searchpath)
        for default in loader.compute_defaults_list(self.config_name, overrides, RunMode.RUN).defaults:
            path, package = str(default.config_path), default.package or ""
            if package.startswith("hydra"):
                continue
            file = next(source for source in loader.get_sources() if source.is_config(path)).load_config(path)
            values: Any = OmegaConf.to_container(file.config)
            entries = [
                key for entry in values.pop("defaults", ()) if isinstance(entry, dict) for key in entry
            ]
            group, _, option = path.rpartition("/")
            keys = flatten(values, f"{package}." if package else "")
            yield ConfigFile(
                group, option, file.path == SHIPPED, keys, [key.split()[-1].lstrip("/") for key in entries]
            )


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
