"""What the command line and the machine say about where jobs run, without importing torch."""

import ctypes
import os

from omegaconf import DictConfig

from gradbound.config.composer import Composer, plain
from gradbound.config.keys import Settings

# For each setting, the plugin's default and ours. Its own stop a job after an hour, for good.
SUBMITIT_DEFAULTS = {"timeout_min": (60, 1440), "max_num_timeout": (0, 20)}


def launcher_kind(composer: Composer) -> str | None:
    """The name of the launcher's class, or None if the user has not chosen one."""
    kind = str(composer.hydra_settings()["launcher"]["_target_"]).rpartition(".")[2]
    is_typed = any("hydra/launcher=" in argument for argument in composer.hydra_overrides)
    return kind if is_typed or kind != "BasicLauncher" else None


def is_remote(composer: Composer) -> bool:
    """Whether the jobs run on other machines, whose GPUs this one cannot see."""
    return launcher_kind(composer) == "SlurmLauncher"


def launcher_settings(composer: Composer, whole: DictConfig) -> Settings:
    """`hydra.launcher`, resolved, with our defaults for submitit."""
    settings = plain(whole.hydra.launcher, resolve=True)
    for key, (theirs, ours) in SUBMITIT_DEFAULTS.items():
        is_typed = any(f"launcher.{key}=" in argument for argument in composer.hydra_overrides)
        if settings.get(key) == theirs and not is_typed:
            settings[key] = ours
    return settings


def driver_reports_gpu() -> bool:
    """Asks NVIDIA's driver. Only torch can tell whether it is able to use that GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return (
        not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) and count.value > 0
    )
