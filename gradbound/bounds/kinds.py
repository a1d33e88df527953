"""What a bound is worth (docs/theory.md)."""

ESTIMATE = "estimate"
MODEL_BASED = "model-based"
CERTIFICATE = "certificate"
KINDS = (ESTIMATE, MODEL_BASED, CERTIFICATE)
