"""Runs: their stages, the store, and the records that reports read."""
