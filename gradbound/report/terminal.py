"""How a run departs from the full protocol, in words."""

from typing import Any


def reductions(reduced: dict[str, Any]) -> str:
    """From `labels.reduced`, such as "prior.draws=8 (full: 256)"."""

    def shown(value: Any) -> str:
        return "all" if value is None else str(value)

    return ", ".join(
        f"{key}={shown(used)}"
        + ("" if key.endswith("width") and full is None else f" (full: {shown(full)})")
        for key, (used, full) in sorted(reduced.items())
    )
