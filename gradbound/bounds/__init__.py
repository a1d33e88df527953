"""Pure functions from measurements to numbers, in float64, without torch or Hydra."""
