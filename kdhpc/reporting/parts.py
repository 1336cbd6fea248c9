"""What a section of the report is made of. Every string is shown as text, never as markup."""

from collections.abc import Sequence
from dataclasses import dataclass

Cell = str | int | float | None


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Table:
    """Numbers are formatted and aligned for the reader; None is an empty cell."""

    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Lines:
    """A chart of (x, y) points. A series has the same colour wherever its name recurs."""

    title: str
    x_label: str
    y_label: str
    series: dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class Transcript:
    """Text in spans, each marked from 0 or False (plain) to 1 or True (in full colour)."""

    title: str
    spans: Sequence[tuple[str, float]]


Block = Text | Table | Lines | Transcript


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
