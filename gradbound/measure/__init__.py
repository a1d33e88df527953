"""Everything that runs a network."""
