"""Draw Figure 1: the loss and the squared gradient norm against the prior's variance."""

import sys

from gradbound.cli.report import draw_experiment

if __name__ == "__main__":
    sys.exit(draw_experiment("figure_1"))
