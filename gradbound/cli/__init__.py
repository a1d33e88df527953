"""The commands, and the only code that knows Hydra."""
