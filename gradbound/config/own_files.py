"""The user's own YAML files, as a source of configs for Hydra."""

import codecs
import io
import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from gradbound.config.cases import EXPERIMENT_FORM
from gradbound.config.text_settings import keep_texts_in_yaml
from gradbound.errors import SettingError

SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")


@dataclass(frozen=True)
class OwnFiles:
    """Hydra's --config-dir (searched after our conf/), --config-path (before) and --config-name."""

    config_dir: Path | None = None
    config_path: Path | None = None
    config_name: str | None = None

    @property
    def folders(self) -> list[Path]:
        """In the order in which they are searched."""
        return [folder for folder in (self.config_path, self.config_dir) if folder]

    def find(self, name: str) -> Path | None:
        """The file of a config, such as "model/mine"."""
        stem = name.removesuffix(Path(name).suffix) if name.endswith(SUFFIXES) else name
        paths = (folder / f"{stem}{suffix}" for folder in self.folders for suffix in SUFFIXES)
        return next(filter(Path.is_file, paths), None)


def _read(path: Path) -> str:
    """Hydra misses a `# @package` line behind a byte-order mark or `---`."""
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise SettingError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    return re.sub(r"\A(\s*)---[ \t]*$", r"\1", "\n".join(text.splitlines()), flags=re.MULTILINE)


class OwnFolder(FileConfigSource):
    """Like Hydra's own source, but takes files as editors save them, and keeps texts as typed."""

    @staticmethod
    def scheme() -> str:
        """What stands before `://` in the search path."""
        return "own"

    def _file(self, config_path: str) -> Path | None:
        hidden = Path(config_path).name.startswith(".")
        return None if hidden else OwnFiles(Path(self.path)).find(config_path)

    def is_config(self, config_path: str) -> bool:
        """Whether the folder has this config."""
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        """Only for a config that `is_config` has found."""
        path = self._file(config_path)
        assert path is not None
        group, text = config_path.rpartition("/")[0].partition("/")[0], _read(path)
        header = self._get_header_dict(text)
        package = (header["package"] or group).replace("_group_", group).replace("_global_", "")
        form = f"\n{EXPERIMENT_FORM}" if group == "experiment" else ""
        try:
            config = OmegaConf.load(io.StringIO(keep_texts_in_yaml(text, package)))
        except (yaml.YAMLError, OSError) as error:
            cause = re.sub(r'in "<[\w ]+>", ', "in ", str(error))
            raise SettingError(f"Cannot read {path}: {cause}{form}") from error
        if not isinstance(config, DictConfig):
            raise SettingError(f"{path} is a list, and must be pairs of `key: value`.{form}")
        return ConfigResult(self.provider, self.full_path(), config, header)


SourcesRegistry.instance().register(OwnFolder)
