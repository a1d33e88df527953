"""Draw Figure 2: the complexity term against λ and depth."""

import sys

from gradbound.cli.report import draw_experiment

if __name__ == "__main__":
    sys.exit(draw_experiment("figure_2"))
