"""Time gradbound beside tuned PyTorch and the usual script, on real MNIST and CIFAR-10."""

import argparse
import sys

import pandas as pd
from benchmark.compare import WORKS, compare, matrix_rate
from benchmark.frozen import frozen_backbone
from benchmark.scaling import scaling

from gradbound.cli.common import exit_status
from gradbound.pipeline.provenance import provenance
from gradbound.pipeline.resolve import checked_device


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--precision", default="float32", help="of gradbound's and tuned PyTorch's training"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", default="", help="the works whose name contains this, frozen or scaling"
    )
    options = parser.parse_args()
    device = checked_device(options.device)
    machine = provenance(device)
    print(
        f"{machine['hardware']}, {machine['threads']} threads, torch {machine['versions']['torch']}"
    )
    print(f"Best float32 matrix product: {matrix_rate(device) / 1e9:.0f} GFLOP/s", flush=True)
    works = [work for work in WORKS if options.only in work.name]
    rows = [compare(work, device, options.precision, options.rounds) for work in works]
    if rows:
        print(pd.DataFrame(rows).to_string(index=False), flush=True)
    if options.only in "frozen backbone":
        row = frozen_backbone(device, options.rounds)
        print(pd.DataFrame([row]).to_string(index=False), flush=True)
    if options.only in "scaling":
        print(pd.DataFrame(scaling(device)).to_string(index=False))
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
