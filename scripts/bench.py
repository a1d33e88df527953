"""Time gradbound beside tuned PyTorch and the usual script, on real MNIST and CIFAR-10."""

import argparse
import sys

import pandas as pd
from benchmark.compare import WORKS, compare, matrix_rate
from benchmark.frozen import frozen_backbone
from benchmark.reproduction import reproduction
from benchmark.scaling import scaling
from benchmark.startup import startup

from gradbound.cli.common import exit_status
from gradbound.pipeline.devices import checked_device
from gradbound.pipeline.provenance import provenance


def show(rows: list[dict[str, object]]) -> None:
    print(pd.DataFrame(rows).to_string(index=False), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--precision", default="float32", help="of gradbound's and tuned PyTorch's training"
    )
    parser.add_argument("--rounds", type=int, default=3)
    rows = [*WORKS, "frozen", "scaling", "startup"]
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*rows, "reproduce"],
        default=rows,
        help="the rows to measure (default: all but reproduce, which takes about an hour)",
    )
    options = parser.parse_args()
    device = checked_device(options.device)
    machine = provenance(device)
    print(
        f"{machine['hardware']}, {machine['threads']} threads, torch {machine['versions']['torch']}"
    )
    print(f"Best float32 matrix product: {matrix_rate(device) / 1e9:.0f} GFLOP/s", flush=True)
    works = [work for name, work in WORKS.items() if name in options.only]
    if works:
        show([compare(work, device, options.precision, options.rounds) for work in works])
    if "frozen" in options.only:
        show([frozen_backbone(device, options.rounds)])
    if "scaling" in options.only:
        show(scaling(device))
    if "startup" in options.only:
        show(startup(device, options.rounds))
    if "reproduce" in options.only:
        show([reproduction("cpu")])
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
