"""Draw Table C.2: the mean and the maximum of the gradient norm."""

import sys

from gradbound.cli.report import draw_experiment

if __name__ == "__main__":
    sys.exit(draw_experiment("table_c2"))
