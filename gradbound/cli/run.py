"""The commands `gradbound` and `gradbound-reproduce`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gradbound.cli.common import exit_status, importing_torch, parser_for

KEYS = """
common keys:
  dataset=     mnist cifar10 cifar100 fashion_mnist mnist_sample gaussian_mixture
               csv npz folder custom
  model=       mlp cnn convnet resnet18[_noskip][_nobn] resnet18_fixup preact_resnet18 googlenet
               vgg11|13|16|19 densenet121 mobilenet efficientnet_b0 narrow_resnet
               pretrained zero_shot custom
  experiment=  table_1 figure_1 figure_2 table_c1 table_c1_early table_c1_narrow table_c2
               label_balance draws posterior_bound certify objectives study
  only.KEY=    just the experiment's cases with this value, such as only.dataset=mnist
  profile=     paper cpu demo            reading=  stated matched
  loss=        nll hinge my_module.my_loss         bounds=[paper_recipe,my_module.my_bound]
  output_dir, data_dir, device, seed, lam, delta, model.depth, model.activation, model.weights,
  train.epochs, train.optimizer, train.weight_decay, train.track, prior.variance, prior.draws,
  prior.examples, hydra/launcher=basic|joblib|submitit_slurm, hydra.run.dir

Runs are stored: the same command does only what is missing.
gradbound-report draws figures and tables; gradbound-status lists done, failed and missing runs."""
EXAMPLES = """examples:
  gradbound dataset=mnist model=mlp model.depth=3 prior.variance=0.01 lam=m seed=0
  gradbound -m model.depth=1,2,3 prior.variance=1e-3,1e-2 lam=sqrt_m,1000,m seed=0,1,2 train=none
  gradbound dataset=cifar10 model=cnn 'prior.variance=[1e-4,1e-3,1e-2]' train=none
  gradbound experiment=table_1 only.dataset=mnist
  gradbound --config-dir my_conf --config-name study --cfg job --resolve
  gradbound experiment=certify dataset=npz dataset.path=my.npz model=custom model._target_=my.Net
"""
REPRODUCE_EXAMPLES = """examples:
  gradbound-reproduce profile=demo      built-in data, offline, a few minutes
  gradbound-reproduce                   real data; profile=paper with CUDA, else cpu
  gradbound-reproduce hydra/launcher=joblib hydra.launcher.n_jobs=4
"""
TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def _folder(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    add = parser.add_argument
    add("-m", "--multirun", action="store_true", help="sweep comma-separated values")
    add("-cd", "--config-dir", type=_folder, metavar="DIR", help="a folder of your own YAML files")
    add("-cp", "--config-path", type=_folder, metavar="DIR", help="the same, searched before ours")
    add("-cn", "--config-name", metavar="NAME", help="your own primary config, in that folder")
    add("--resolve", action="store_true", help="with --cfg: replace each ${…} by its value")
    add("-p", "--package", help="with --cfg: print only this part, such as model")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--plan", action="store_true", help="print the plan and its expected time, and stop")
    add("-c", "--cfg", choices=["job", "hydra", "all"], help="print the settings and stop")
    add("-i", "--info", choices=TOPICS, nargs="?", const="all", help="print Hydra's information")
    arguments = parser.parse_intermixed_args(argv)
    if (arguments.resolve or arguments.package) and not arguments.cfg:
        parser.error("--resolve and --package need --cfg")
    return arguments


def _sweep(arguments: argparse.Namespace, reproduce: bool) -> tuple[int, list[Path]]:
    """Torch takes seconds to import, so it waits until every key is known to exist."""
    from hydra.core.utils import env_override

    from gradbound.cli.hydra_output import show_configs, show_info
    from gradbound.config.composer import plain
    from gradbound.config.expand import Expander
    from gradbound.config.launcher import default_profile, driver_reports_gpu, read_launcher
    from gradbound.config.own_files import OwnFiles

    files = OwnFiles(arguments.config_dir, arguments.config_path, arguments.config_name)
    expander = Expander(arguments.overrides, files, arguments.multirun, reproduce)
    configs = expander.configs("cpu")
    whole = expander.with_hydra(configs[0])
    if arguments.cfg or arguments.info:
        if not expander.names_profile:
            launcher = read_launcher(expander.composer, whole)
            device = configs[0].settings["device"]
            configs = expander.configs(default_profile(launcher, str(device), driver_reports_gpu))
        if arguments.cfg:
            show_configs(expander, configs, arguments.cfg, arguments.package, arguments.resolve)
        else:
            show_info(expander, configs[0], arguments.info)
        return 0, []
    with env_override(plain(whole.hydra.job.env_set, resolve=True)):
        with importing_torch():
            from gradbound.cli.sweep import run_sweep
        return run_sweep(expander, configs, arguments.plan, show=not reproduce)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `gradbound`. The status is 1 if a run failed, and 2 for a bad setting."""
    description = "Compute PAC-Bayes bounds and risk certificates for a model on a data set."
    arguments = _parse(parser_for("gradbound", description, EXAMPLES + KEYS), argv)
    return exit_status(lambda: _sweep(arguments, reproduce=False)[0])


def reproduce(argv: Sequence[str] | None = None) -> int:
    """Runs `gradbound-reproduce`, with the same statuses."""
    description = "Run all of the paper's experiments under both readings, and write the report."
    arguments = _parse(
        parser_for("gradbound-reproduce", description, REPRODUCE_EXAMPLES + KEYS), argv
    )

    def command() -> int:
        status, folders = _sweep(arguments, reproduce=True)
        for folder in folders:
            if (folder / "runs").is_dir():
                from gradbound.paper.build import build_report

                print(f"Report: {build_report(folder) / 'index.html'}")
        return status

    return exit_status(command)
