"""Settings and their checks, Hydra's composition, and an experiment's cases. No torch."""
