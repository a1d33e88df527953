"""The commands `gradbound` and `gradbound-reproduce`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gradbound.cli.common import exit_status, parser_for

KEYS = """
common keys:
  dataset=     mnist cifar10 cifar100 fashion_mnist mnist_sample gaussian_mixture npz folder custom
  model=       mlp cnn convnet resnet18[_noskip][_nobn] preact_resnet18 googlenet vgg11|13|16|19
               densenet121 mobilenet efficientnet_b0 custom
  experiment=  table_1 figure_1 figure_2 table_c1 table_c2 label_balance draws posterior_bound
               certify
  profile=     paper cpu demo            reading=  stated matched
  output_dir, data_dir, device, seed, lam, delta, loss, model.depth, train.epochs,
  prior.variance, prior.draws, prior.examples, hydra/launcher=joblib|submitit_slurm

Runs are stored: the same command does only what is missing.
gradbound-report draws figures and tables; gradbound-status lists done, failed and missing runs."""
EXAMPLES = """examples:
  gradbound dataset=mnist model=mlp model.depth=3 prior.variance=0.01 lam=m seed=0
  gradbound -m model.depth=1,2,3 prior.variance=1e-3,1e-2 lam=sqrt_m,1000,m seed=0,1,2 train=none
  gradbound dataset=cifar10 model=cnn 'prior.variance=[1e-4,1e-3,1e-2]' train=none
  gradbound experiment=table_1
  gradbound experiment=certify dataset=npz dataset.path=my.npz model=custom model._target_=my.Net
"""
REPRODUCE_EXAMPLES = """examples:
  gradbound-reproduce profile=demo      built-in data, offline, a few minutes
  gradbound-reproduce                   real data; profile=paper with CUDA, else cpu
  gradbound-reproduce hydra/launcher=joblib hydra.launcher.n_jobs=4
"""


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="sweep comma-separated values"
    )
    parser.add_argument("-cd", "--config-dir", type=Path, help="a folder with your own YAML files")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the resolved settings and stop")
    parser.add_argument("--plan", action="store_true", help="print the plan and stop")
    return parser.parse_intermixed_args(argv)


def _sweep(arguments: argparse.Namespace, reproduce: bool) -> tuple[int, list[Path]]:
    from gradbound.cli.sweep import sweep

    config_dir = arguments.config_dir and arguments.config_dir.expanduser().absolute()
    only = "config" if arguments.cfg else "plan" if arguments.plan else None
    return sweep(arguments.overrides, config_dir, arguments.multirun or reproduce, reproduce, only)


def main(argv: Sequence[str] | None = None) -> int:
    description = "Compute PAC-Bayes bounds and risk certificates for a model on a data set."
    arguments = _parse(parser_for("gradbound", description, EXAMPLES + KEYS), argv)
    return exit_status(lambda: _sweep(arguments, reproduce=False)[0])


def reproduce(argv: Sequence[str] | None = None) -> int:
    description = "Run all of the paper's experiments under both readings, and write the report."
    arguments = _parse(
        parser_for("gradbound-reproduce", description, REPRODUCE_EXAMPLES + KEYS), argv
    )

    def command() -> int:
        status, folders = _sweep(arguments, reproduce=True)
        from gradbound.report.build import build_report

        for folder in folders:
            if (folder / "runs").is_dir():
                print(f"Report: {build_report(folder) / 'index.html'}")
        return status

    return exit_status(command)
