"""Files, stages and typed records (docs/store.md). No torch and no Hydra."""
