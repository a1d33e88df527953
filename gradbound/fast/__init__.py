"""Fast paths. Each computes the same values as a general path, and is tested against it."""
