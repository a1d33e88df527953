"""Risk certificates on the 0-1 loss."""
