"""Hydra configuration, shipped as the package gradbound.conf."""
