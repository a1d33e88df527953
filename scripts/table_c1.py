"""Draw Table C.1: ResNet18 with and without skip connections and BatchNorm."""

import sys

from gradbound.cli.report import draw_experiment

if __name__ == "__main__":
    sys.exit(draw_experiment("table_c1"))
