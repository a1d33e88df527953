"""A printed certificate must still be one."""

from decimal import ROUND_CEILING, Context


def rounded_up(value: float, digits: int = 4) -> str:
    return f"{Context(digits, ROUND_CEILING).create_decimal(repr(float(value))):f}"
