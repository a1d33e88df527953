"""The commands: Hydra composes their settings and launches their jobs."""
