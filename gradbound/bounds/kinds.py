"""What a bound is worth (docs/theory.md)."""

ESTIMATE = "estimate"
MODEL_BASED = "model-based"
CERTIFICATE = "certificate"
