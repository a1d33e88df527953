"""The command `gradbound-verify`."""

from collections.abc import Sequence
from pathlib import Path

from gradbound.checks import refuse_unknown
from gradbound.cli.common import exit_status, parser_for
from gradbound.errors import SettingError

DESCRIPTION = "Check a saved certificate against the data. The status is 1 on any difference."
EXAMPLES = """examples:
  gradbound-verify certificate.safetensors dataset=mnist
  gradbound-verify mine.safetensors dataset=npz dataset.path=my.npz \\
      model=custom model._target_=my_module.Net

A built-in model and the standardisation are rebuilt from the file. Any other model is given here:
code that the file names is never imported. The other settings are data_dir and device."""
GROUPS = ("dataset", "model", "data_dir", "device")


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 0 if the certificate holds up, 1 if it does not, and 2 for a bad setting."""
    parser = parser_for("gradbound-verify", DESCRIPTION, EXAMPLES, file="the saved certificate")
    add = parser.add_argument
    add(
        "--draws",
        type=int,
        help="how many fresh weight draws; by default as many as it used, and at least 2,000",
    )
    add("--seed", type=int, help="the seed of those draws; by default a new one each time")
    add(
        "--features",
        type=Path,
        metavar="DIR",
        help="reuse a backbone's features from this folder, such as outputs/cpu/features, and "
        "compute only a few again; by default all are computed",
    )
    add("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own YAML files")
    arguments = parser.parse_intermixed_args(argv)

    def command() -> int:
        groups = {o.partition("=")[0].lstrip("+~").partition(".")[0] for o in arguments.overrides}
        refuse_unknown(groups, GROUPS)
        if "dataset" not in groups:
            raise SettingError("Say which data to check it against, such as dataset=mnist.")

        from gradbound.config.expand import Expander
        from gradbound.config.own_files import OwnFiles

        files = OwnFiles(arguments.config_dir and arguments.config_dir.expanduser().absolute())
        expander = Expander(["experiment=certify", *arguments.overrides], files)
        (config,) = expander.configs("paper")

        from gradbound.fast import keep_freed_memory
        from gradbound.pipeline.rebuild import review_file
        from gradbound.pipeline.resolve import runs_from

        keep_freed_memory()
        (run,) = runs_from(expander.resolved(config))
        path = Path(arguments.file).expanduser()
        features = arguments.features and arguments.features.expanduser()
        found = review_file(path, run, "model" in groups, arguments.draws, arguments.seed, features)
        print(found.bound)
        for title, lines in (("Verified", found.checked), ("Taken on trust", found.trusted)):
            print(f"\n{title}:", *lines, sep="\n  ")
        return 0

    return exit_status(command)
