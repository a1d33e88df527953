"""Hydra's composition of conf/ and the user's own YAML files, as plain dictionaries."""

import codecs
import contextlib
import copy
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gradbound.checks import one_of
from gradbound.errors import SettingError

GROUPS = ("dataset", "model", "prior", "train", "posterior")
FRAMES = ("experiment", "profile", "reading")


@contextlib.contextmanager
def setting_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise SettingError(str(error).split("\nConfig search path")[0].strip()) from error


def _copy_as_plain_yaml(source: Path, target: Path) -> None:
    """Hydra misses a `# @package` line behind a byte-order mark or `---`, and every .yml file."""
    if not source.is_dir():
        raise SettingError(f"--config-dir: {source} is not a folder.")
    groups = [source / group for group in (*GROUPS, *FRAMES, "hydra")]
    files = [*source.iterdir(), *(path for group in groups for path in group.rglob("*"))]
    for path in files:
        if path.suffix.lower() not in (".yaml", ".yml") or path.name.startswith("."):
            continue
        content = path.read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = content.decode("utf-16" if wide else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise SettingError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
        destination = (target / path.relative_to(source)).with_suffix(".yaml")
        destination.parent.mkdir(parents=True, exist_ok=True)
        plain = re.sub(r"\A\s*---[ \t]*$", "", "\n".join(text.splitlines()), flags=re.MULTILINE)
        destination.write_text(plain + "\n", "utf-8")


def search_path(folder: Path) -> str:
    return f"hydra.searchpath=[{json.dumps(f'file://{folder}', ensure_ascii=False)}]"


class Composer:
    def __init__(self, user_folder: Path, copy_folder: Path) -> None:
        self._user_folder, self._copy_folder = user_folder, copy_folder
        self._composed: dict[tuple[str, ...], tuple[dict[str, Any], dict[str, Any]]] = {}
        self.loader = GlobalHydra.instance().config_loader()

    @classmethod
    @contextlib.contextmanager
    def open(cls, config_dir: Path | None) -> Iterator["Composer"]:
        with (
            tempfile.TemporaryDirectory() as folder,
            initialize_config_module("gradbound.conf", job_name="gradbound", version_base="1.3"),
        ):
            if config_dir:
                _copy_as_plain_yaml(config_dir, Path(folder))
            yield cls(config_dir or Path(folder), Path(folder))

    def options(self, group: str) -> list[str]:
        own = (self._copy_folder / group).rglob("*.yaml")
        names = {p.relative_to(self._copy_folder / group).with_suffix("").as_posix() for p in own}
        return sorted(names | set(self.loader.get_group_options(group)))

    def file(self, name: str) -> dict[str, Any]:
        return OmegaConf.to_container(compose(name))  # type: ignore[return-value]

    def compose(self, choices: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The unresolved config, and the option that each group ended up with."""
        key = tuple(f"{group}={name}" for group, name in sorted(choices.items()))
        if key not in self._composed:
            for group, name in choices.items():
                one_of(*self.options(group)).check(group, name)
            try:
                with setting_errors():
                    arguments = [*key, search_path(self._copy_folder)]
                    composed = compose("config", arguments, return_hydra_config=True)
            except (SettingError, ValueError, TypeError) as error:
                message = str(error).replace(str(self._copy_folder), str(self._user_folder))
                raise SettingError(message) from error
            config: Any = OmegaConf.to_container(composed)
            hydra = config.pop("hydra")
            chosen = hydra["runtime"]["choices"]
            if hydra["sweeper"].get("params") or chosen["hydra/launcher"] != "basic":
                raise SettingError(
                    "A YAML file sets hydra.sweeper.params or hydra/launcher, which would be "
                    "ignored. Give the launcher on the command line, and the sweep with -m or as "
                    "an experiment's cases."
                )
            self._composed[key] = config, {group: chosen[group] for group in (*GROUPS, *FRAMES)}
        return copy.deepcopy(self._composed[key])
