"""Draw Table 1: the whole bound beside its baselines."""

import sys

from gradbound.cli.report import draw_experiment

if __name__ == "__main__":
    sys.exit(draw_experiment("table_1"))
