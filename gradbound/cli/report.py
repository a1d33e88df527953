"""The command `gradbound-report`."""

from collections.abc import Sequence

from gradbound.cli.common import exit_status, parser_for, plain_options, stored_folders
from gradbound.errors import SettingError

DESCRIPTION = "Write results.csv, figures, tables, verdicts and index.html from stored runs."
EXAMPLES = """examples:
  gradbound-report                                   every folder under outputs/
  gradbound-report output_dir=outputs/cpu
  gradbound-report profile=cpu x=prior_variance y=mean_grad_sq by=depth
  gradbound-report x=lam y=complexity by=depth bound=theorem_3_6 prior_variance=0.01

x, y and by are columns of results.csv. Any other column=value keeps only those rows."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser_for("gradbound-report", DESCRIPTION, EXAMPLES).parse_args(argv)

    def command() -> int:
        from gradbound.report.build import build_report
        from gradbound.report.results import COLUMNS
        from gradbound.report.sweep_plot import plot_sweep

        options = plain_options(arguments.overrides, ("output_dir", "x", "y", "by", *COLUMNS))
        folders = stored_folders(options)
        plot = {
            key: value for key, value in options.items() if key not in ("output_dir", "profile")
        }
        if plot and not {"x", "y"} <= set(plot):
            raise SettingError("A plot needs both x=<column> and y=<column>.")
        axes = [plot.pop(key, None) for key in ("x", "y", "by")]
        for folder in folders:
            if axes[0] and axes[1]:
                print(f"Plot: {plot_sweep(folder, axes[0], axes[1], axes[2], plot)}")
            else:
                print(f"Report: {build_report(folder) / 'index.html'}")
        return 0

    return exit_status(command)
