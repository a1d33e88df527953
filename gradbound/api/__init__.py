"""The public functions. `gradbound` exports each under its own name."""
