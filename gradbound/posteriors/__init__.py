"""A module for each kind of posterior, their registry, and the fitting that they share."""
