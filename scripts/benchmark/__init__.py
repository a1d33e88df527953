"""gradbound timed beside a plain PyTorch script (docs/performance.md)."""
