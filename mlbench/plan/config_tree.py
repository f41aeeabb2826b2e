"""The config files as Hydra finds them, through its compose API.

Hydra keeps its state in singletons. A program that calls `mlbench.compare` may be a Hydra
application itself, so each use puts that state back.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import hydra
import yaml
from hydra import version
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from packaging.version import Version

from mlbench.core.config import flatten
from mlbench.core.errors import UserError
from mlbench.plan.request import ConfigFiles, too_deep

_PACKAGE = Path(__file__).parent.parent
# A wheel holds conf/ inside the package, and a checkout beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
VERSION_BASE = "1.3"
_APP = "mlbench"
# Keys that only make sense at the top of the config, by the group whose file holds them.
_TOP_LEVEL_KEYS = {"workload": {"workload", "rules"}, "sweep": {"sweep", "hydra"}}


class _MoreFolders(SearchPathPlugin):
    """Extends the search path, but only while a `ConfigTree` is in use."""

    paths: ClassVar[list[tuple[str, str]]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for provider, path in self.paths:
            search_path.append(provider, path)


class ConfigTree:
    """`searchpath` is the command line's hydra.searchpath."""

    def __init__(self, files: ConfigFiles, searchpath: Any = None) -> None:
        self.folder = _folder("--config-path", files.path) if files.path else CONF
        self.name = (files.name or "config").removesuffix(".yaml")
        self._files: dict[str, ConfigResult] = {}
        self.has_own_primary = (self.folder, self.name) != (CONF, "config")
        self._paths = [(_APP, f"file://{CONF}")] if self.folder != CONF else []
        if files.dir is not None:
            self._paths.append(("command-line", f"file://{_folder('--config-dir', files.dir)}"))
        self._find_sources()
        if searchpath is None and self.has_own_primary and (primary := self.file(self.name)):
            with _explaining_errors():
                searchpath = OmegaConf.select(primary.config, "hydra.searchpath")
        if isinstance(searchpath, str) or not isinstance(searchpath, Sequence | None):
            raise UserError("hydra.searchpath is a list, as in 'hydra.searchpath=[file://conf]'.")
        if searchpath:
            self._paths += [("hydra.searchpath", str(path)) for path in searchpath]
            self._find_sources()

    def _find_sources(self) -> None:
        with self._initialized():
            self.loader = GlobalHydra.instance().config_loader()
        self._sources = [source for source in self.loader.get_sources() if source.available()]

    def unavailable(self) -> list[str]:
        """The entries of the search path that name nothing."""
        return [s.full_path() for s in self.loader.get_sources() if s not in self._sources]

    def is_group(self, key: str) -> bool:
        group = key.partition("@")[0]
        return "." not in group and any(source.is_group(group) for source in self._sources)

    def options(self, group: str) -> list[str]:
        sources = [source for source in self._sources if source.is_group(group)]
        return sorted({name for s in sources for name in s.list(group, ObjectType.CONFIG)})

    def file(self, config_path: str) -> ConfigResult | None:
        """One file, such as experiment/bptt, before any composing."""
        sources = [source for source in self._sources if source.is_config(config_path)]
        if sources and config_path not in self._files:
            with _explaining_errors(), _at_top_level_by_keys():
                self._files[config_path] = sources[0].load_config(config_path)
        return self._files.get(config_path)

    def is_stored_sweep(self, config_path: str) -> bool:
        """A file in sweep/ is a grid, or else a workload's keys with their defaults."""
        file = self.file(config_path) if config_path.startswith("sweep/") else None
        return file is not None and file.header["package"] == "_global_"

    def stored_sweeps(self) -> list[str]:
        found = []
        for name in self.options("sweep"):
            with contextlib.suppress(UserError):  # a broken file is refused when it is used
                found += [name] * self.is_stored_sweep(f"sweep/{name}")
        return found

    def keys_in(self, config_path: str) -> set[str]:
        """The keys that the file sets, and the groups that it picks from."""
        content = self.content(config_path)
        content.pop("defaults", None)
        return {key for key, _ in flatten(content)} | set(self.picks_in(config_path))

    def picks_in(self, config_path: str) -> dict[str, Any]:
        """Group to option, by the file's defaults list."""
        entries = self.content(config_path).get("defaults", [])
        pairs = [pair for entry in entries if isinstance(entry, dict) for pair in entry.items()]
        return {group.split()[-1].lstrip("/"): option for group, option in pairs}

    def content(self, config_path: str) -> Any:
        file = self.file(config_path)
        return OmegaConf.to_container(file.config) if file else {}

    def files_used(self, groups: Sequence[str]) -> list[str]:
        with self._initialized():
            listed = self.loader.compute_defaults_list(self.name, list(groups), RunMode.RUN)
        return [str(default.config_path) for default in listed.defaults]

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        with self._initialized():
            return hydra.compose(self.name, list(overrides), return_hydra_config=True)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Hydra as if no program had used it yet, but with these folders on its search path."""
        Plugins.instance().register(_MoreFolders)
        their_hydra, their_base = GlobalHydra.instance().hydra, version.getbase()
        their_job = JobRuntime().conf.copy()
        GlobalHydra.instance().clear()
        _MoreFolders.paths = self._paths
        try:
            with _at_top_level_by_keys():
                yield
        finally:
            _MoreFolders.paths = []
            GlobalHydra.instance().hydra, JobRuntime().conf = their_hydra, their_job
            if isinstance(their_base, Version):  # else nobody had set one
                version.setbase(str(their_base))

    @contextlib.contextmanager
    def _initialized(self) -> Iterator[None]:
        with self.in_use(), _explaining_errors():
            hydra.initialize_config_dir(str(self.folder), _APP, VERSION_BASE)
            yield


@contextlib.contextmanager
def _at_top_level_by_keys() -> Iterator[None]:
    """Hydra sees `# @package _global_` only on a file's first line. The keys show it as well."""

    def placing(load: Any) -> Any:
        def load_config(source: ConfigSource, config_path: str) -> ConfigResult:
            file, group = load(source, config_path), config_path.partition("/")[0]
            is_top = group == "experiment" or not _TOP_LEVEL_KEYS.get(group, set()).isdisjoint(
                file.config
            )
            if is_top and file.header["package"] is None:
                file.header["package"] = "_global_"
            return file

        return load_config

    with contextlib.ExitStack() as stack:
        for kind in ConfigSource.__subclasses__():
            stack.enter_context(patch.object(kind, "load_config", placing(kind.load_config)))
        yield


@contextlib.contextmanager
def as_current_job(config: DictConfig) -> Iterator[None]:
    """Have ${hydra:…} read this config."""
    current = HydraConfig.instance()
    theirs = current.cfg
    current.set_config(config)
    try:
        yield
    finally:
        current.cfg = theirs
        OmegaConf.set_readonly(config.hydra, False)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RecursionError:
        raise too_deep("A config file") from None
    except KeyError as error:
        if isinstance(error, OmegaConfBaseException):
            raise _cannot_compose(error) from error
        raise UserError(
            f"hydra.job.env_copy names {error}, which is not set. Set it, or take it off the list."
        ) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise _cannot_compose(error) from error


def _cannot_compose(error: Exception) -> UserError:
    cause = str(error).partition("Config search path")[0] or str(error.__cause__)
    return UserError(f"The config cannot be composed: {' '.join(cause.split())}")


def _folder(flag: str, typed: str) -> Path:
    folder = Path(typed.removeprefix("file://")).expanduser().absolute()
    if not folder.is_dir():
        raise UserError(f"{flag} {typed} is not a folder. Correct the path.")
    return folder
