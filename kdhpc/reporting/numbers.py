"""Numbers as a reader wants them."""

import math
from datetime import timedelta


def figure(value: float) -> str:
    """Four decimals for the usual metric, so that a column lines up."""
    if isinstance(value, int) or (math.isfinite(value) and abs(value) >= 1000):
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        return f"{value:.1e}"
    return f"{value:.4f}" if abs(value) < 100 else f"{value:.1f}"


def signed(value: float) -> str:
    return f"{'+' * (value > 0)}{figure(value)}"


def short(value: float) -> str:
    """Three digits, as in 1.25M."""
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=math.ceil(seconds)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
