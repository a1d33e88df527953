"""Hydra's composition of conf/ and the user's own YAML files, as plain dictionaries."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ConfigDefault, GroupDefault
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import Container, DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from gradbound.checks import one_of
from gradbound.config.keys import FRAMES, GROUPS, Layer, Settings, leaves
from gradbound.config.own_files import OwnFiles, OwnFolder
from gradbound.config.text_settings import quoted
from gradbound.errors import SettingError

BUILT_IN = "main"


@contextlib.contextmanager
def setting_errors() -> Iterator[None]:
    """Turns what Hydra and OmegaConf raise for a bad config into a message for the user."""
    try:
        yield
    except SettingError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError) as error:
        message = str(error) or str(error.__cause__)
        raise SettingError(message.split("\nConfig search path")[0].strip()) from error


def plain(config: Container, resolve: bool = False) -> Settings:
    """As a dictionary. When resolving, a value that is still `???` is refused."""
    with setting_errors():
        values = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
    return cast(Settings, values)


def _hydra(files: OwnFiles) -> Hydra:
    version.setbase("1.3")
    search = create_config_search_path("pkg://gradbound.conf")
    for option, folder, before in (
        ("--config-path", files.config_path, BUILT_IN),
        ("--config-dir", files.config_dir, "schema"),
    ):
        if folder and not folder.is_dir():
            raise SettingError(f"{option}: {folder} is not a folder.")
        if folder:
            search.prepend(option, f"{OwnFolder.scheme()}://{folder}", SearchPathQuery(before))
    return Hydra("gradbound", ConfigLoaderImpl(search))


def _is_complete(group: str, section: object) -> bool:
    marks = {"dataset": "source", "model": "_target_"}
    return group in GROUPS and isinstance(section, dict) and marks.get(group, "name") in section


class Composer:
    """Composes the primary config for a choice of options.

    `own_keys` are the settings that the user's primary config writes out, and `groups` the groups
    that it has. `defaults` are the settings outside any group, from conf/config.yaml.
    `hydra_overrides` are the command's arguments that start with "hydra".
    """

    def __init__(self, files: OwnFiles, hydra_overrides: Sequence[str] = ()) -> None:
        self.files, self.hydra_overrides = files, list(hydra_overrides)
        self.hydra = _hydra(files)
        self._repository = cast(ConfigLoaderImpl, self.hydra.config_loader).repository
        self._composed: dict[tuple[str, ...], tuple[DictConfig, Settings]] = {}
        self._last_whole = OmegaConf.create()
        sources = self._repository.get_sources()
        ours = next(source for source in sources if source.provider == BUILT_IN)
        self.defaults = plain(ours.load_config("config").config)
        default_options = self.defaults.pop("defaults")
        self.primary, self.groups = "config", set(GROUPS)
        self.own_keys: set[str] = set()
        if files.config_name or OwnFiles(files.config_path).find("config"):
            options = {g: o for entry in default_options[1:] for g, o in entry.items()}
            with setting_errors():
                self._adopt_primary(files.config_name or "config", options)

    def file(self, name: str) -> Settings:
        """One config's own content, such as "train/sgd", without what its defaults list adds."""
        with setting_errors():
            loaded = self._repository.load_config(name)
        return plain(loaded.config) if loaded else {}

    def file_name(self, group: str, option: object) -> str:
        """Where an option is written, for a message."""
        name = f"{group}/{option}" if option else self.files.config_name or "config"
        return str(self.files.find(name) or f"conf/{name}.yaml")

    def options(self, group: str) -> list[str]:
        """The names that `group=` takes."""
        return self._repository.get_group_options(group)

    def _included(self, name: str, seen: set[str]) -> Iterator[ConfigResult]:
        """A config, and those that its defaults list names outside any group."""
        seen.add(name)
        if loaded := self._repository.load_config(name):
            yield loaded
            for entry in loaded.defaults_list or []:
                if isinstance(entry, ConfigDefault) and not entry.is_self():
                    path = str(entry.path).lstrip("/")
                    yield from self._included(path, seen) if path not in seen else ()

    def _adopt_primary(self, name: str, default_options: Layer) -> None:
        """The user's primary config, with our default for each group that it leaves out."""
        path = self.files.find(name)
        if path is None:
            if name in ("config", "config.yaml"):
                return
            where = " or ".join(map(str, self.files.folders)) or "a folder given by --config-dir"
            raise SettingError(f"--config-name {name}: there is no such YAML file in {where}.")
        own = plain(OwnFolder("own", f"own://{path.parent}").load_config(path.name).config)
        entries: list[object] = own.pop("defaults", None) or []
        if not isinstance(entries, list):
            raise SettingError(f"{path}: `defaults` must be a list, with a dash before each entry.")
        self.primary, store = f"own_{path.stem}", ConfigStore.instance().store
        store(self.primary, {"defaults": entries} | own, provider=str(path))
        parts = list(self._included(self.primary, set()))
        written = [plain(part.config) for part in parts if part.provider != BUILT_IN]
        self.own_keys = {key for values in written for key in leaves(values)}
        present = {
            str(entry.group).lstrip("/")
            for part in parts
            for entry in part.defaults_list or []
            if isinstance(entry, GroupDefault) and not entry.is_override()
        }
        self.groups |= present - set(FRAMES)
        missing = {
            group: option
            for group, option in default_options.items()
            if group not in present and not any(_is_complete(group, v.get(group)) for v in written)
        }
        # An experiment may override the other groups only if it comes after them.
        last = [{"experiment": missing.pop("experiment")}] if "experiment" in missing else []
        entries = [*({group: option} for group, option in missing.items()), *entries]
        entries += [] if "_self_" in entries else ["_self_"]
        ends = [n for n, e in enumerate(entries, 1) if e != "_self_" and "'override " not in str(e)]
        entries[max(ends, default=0) : max(ends, default=0)] = last
        store(self.primary, {"defaults": entries} | own, provider=str(path))

    def arguments(self, choices: Mapping[str, object]) -> list[str]:
        """The overrides with which Hydra composes these options."""
        for group, option in choices.items():
            if not isinstance(option, str):
                one_of(*self.options(group)).check(group, option)
        chosen = [f"{group}={quoted(str(option))}" for group, option in sorted(choices.items())]
        return chosen + self.hydra_overrides

    def _load(self, choices: Mapping[str, object]) -> tuple[DictConfig, Settings]:
        key = tuple(self.arguments(choices))
        if key not in self._composed:
            with setting_errors():
                composed = self.hydra.compose_config(self.primary, list(key), RunMode.RUN)
            values = self.defaults | plain(composed)
            self._refuse_what_is_ignored(values, first=not choices)
            self._composed[key] = composed.hydra, values
        return self._composed[key]

    def _refuse_what_is_ignored(self, values: Settings, first: bool) -> None:
        if values["hydra"]["sweeper"].get("params"):
            raise SettingError(
                "A YAML file sets hydra.sweeper.params, which would be ignored. "
                "Give the sweep with -m, or as an experiment's cases."
            )
        if values["hydra"]["callbacks"]:
            raise SettingError("hydra.callbacks is not allowed: they would never be called.")
        if not first and values["hydra"]["launcher"] != self.hydra_settings()["launcher"]:
            raise SettingError(
                "A group's YAML file sets the launcher, which would be ignored. "
                "Give it on the command line or in the primary config."
            )
        for group in (*GROUPS, *FRAMES):
            if not isinstance(values.get(group), dict | None):
                raise SettingError(
                    f"A YAML file has `{group}: {values[group]}` among its settings. Choose an "
                    f"option in its defaults list instead: `- override /{group}: {values[group]}`."
                )

    def hydra_settings(self, choices: Mapping[str, object] | None = None) -> Settings:
        """Hydra's own settings, unresolved."""
        return self._load(choices or {})[1]["hydra"]

    def compose(self, choices: Mapping[str, object]) -> tuple[Settings, Layer]:
        """The unresolved config, and the option that each group ended up with."""
        values = dict(self._load(choices)[1])
        chosen = values.pop("hydra")["runtime"]["choices"]
        return copy.deepcopy(values), {g: chosen.get(g) for g in (*self.groups, *FRAMES)}

    def with_hydra(
        self,
        settings: Settings,
        choices: Mapping[str, object],
        chosen: Layer,
        overrides: list[Override],
        multirun: bool,
    ) -> DictConfig:
        """The config as Hydra has it during a job, so that `${hydra:…}` can be resolved."""
        with setting_errors():
            whole = OmegaConf.create(settings)
            # One command has one ${now:…}.
            OmegaConf.copy_cache(self._last_whole, whole)
            self._last_whole = whole
            whole.hydra = self._load(choices)[0]
            hydra, naming = whole.hydra, whole.hydra.job.config.override_dirname
            hydra.mode = RunMode.MULTIRUN if multirun else RunMode.RUN
            hydra.runtime.choices = plain(hydra.runtime.choices) | chosen
            hydra.overrides.task = [override.input_line for override in overrides]
            hydra.job.config_name = self.files.config_name or "config"
            hydra.job.override_dirname = get_overrides_dirname(
                overrides, naming.exclude_keys, naming.item_sep, naming.kv_sep
            )
            HydraConfig.instance().set_config(whole)
            with read_write(hydra):
                folder = hydra.sweep.dir if multirun else hydra.run.dir
                hydra.runtime.output_dir = str(Path(folder).expanduser().absolute())
            HydraConfig.instance().set_config(whole)
        return whole
