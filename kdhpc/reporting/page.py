"""Writes report.html: one file with no script and no link, in which all text is escaped.

This module works out where a chart's marks go, and the template page.html draws them as SVG. Long curves are averaged
down, so that the page does not grow with the number of steps.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np

from kdhpc.reporting.blocks import Block, Lines, Section, figure, short, signed
from kdhpc.reporting.verdict import Place, Verdict

LEFT, RIGHT, TOP, BOTTOM = 50, 346, 8, 176  # the plot, inside the template's box of 360 x 214
MOST_POINTS, MOST_DOTS = 200, 24


class Tick(NamedTuple):
    at: float
    label: str


class Axis:
    """From round number to round number."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        whole = all(value == int(value) for value in values)
        span = max(high - low, abs(high) / 20) if high > low else abs(high) or 1
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= span), whole)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        self._low, self._high, self._start, self._end = first * step, last * step, start, end
        self.ticks = [Tick(self.place(n * step), short(n * step)) for n in range(first, last + 1)]

    def place(self, value: float) -> float:
        return round(self._start + (value - self._low) / (self._high - self._low) * (self._end - self._start), 1)


@dataclass(frozen=True)
class Plot:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    series: dict[str, list[tuple[float, float]]]
    averaged: bool


def _thinned(points: np.ndarray) -> np.ndarray:
    """Neighbours are averaged, so that a page does not grow with the steps."""
    if len(points) <= MOST_POINTS:
        return points
    return np.array([run.mean(0) for run in np.array_split(points, MOST_POINTS)])


def plot(lines: Lines) -> Plot | None:
    arrays = {name: np.array(points, float).reshape(-1, 2) for name, points in lines.series.items()}
    finite = {name: kept for name, points in arrays.items() if len(kept := points[np.isfinite(points).all(1)])}
    if not finite:
        return None
    series = {name: _thinned(points) for name, points in finite.items()}
    x = Axis(np.concatenate(list(finite.values()))[:, 0].tolist(), LEFT, RIGHT)
    y = Axis(np.concatenate(list(series.values()))[:, 1].tolist(), BOTTOM, TOP)
    placed = {name: [(x.place(a), y.place(b)) for a, b in points.tolist()] for name, points in series.items()}
    return Plot(x.ticks, y.ticks, placed, any(len(points) > MOST_POINTS for points in finite.values()))


def difference_axis(ranking: Sequence[Place]) -> Axis:
    """In percent of the width, for the intervals beside the ranking."""
    ends = [end for place in ranking for end in (place.difference, place.low, place.high) if end is not None]
    return Axis([0, *ends], 6, 94)


COLOURS, DASHES = 8, 3  # of page.css


class _Styles:
    """The seeds of an arm share one style, and a name keeps its style throughout the page."""

    def __init__(self, families: Mapping[str, str]) -> None:
        self._families = families
        self._numbers = {family: number for number, family in enumerate(dict.fromkeys(families.values()))}

    def of(self, name: str) -> str:
        number = self._numbers.setdefault(self._families.get(name, name), len(self._numbers))
        return f"colour{number % COLOURS} dash{number // COLOURS % DASHES}"

    def legend(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self._families.get(name, name) for name in names))


def _runs(blocks: Sequence[Block]) -> list[Block | list[Lines]]:
    """Charts that follow each other share a grid."""
    runs: list[Block | list[Lines]] = []
    for block in blocks:
        if isinstance(block, Lines) and runs and isinstance(runs[-1], list):
            runs[-1].append(block)
        else:
            runs.append([block] if isinstance(block, Lines) else block)
    return runs


def render(
    title: str,
    verdict: Verdict,
    sections: Sequence[Section],
    families: Mapping[str, str],
    fallbacks: Mapping[str, Sequence[str]] | None = None,
    warnings: Sequence[str] = (),
) -> bytes:
    joined: list[tuple[str, list[Block]]] = []
    for section in sections:
        if section.title or not joined:
            joined.append((section.title, []))
        joined[-1][1].extend(section.blocks)
    stages_of: dict[str, list[str]] = {}  # arms tend to fall back alike
    for stage, lines in (fallbacks or {}).items():
        for line in lines:
            stages_of.setdefault(line, []).append(stage)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "signed": signed, "kind": lambda it: type(it).__name__}
    template, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.css"))
    page = environment.from_string(template).render(
        title=title,
        style=style,
        verdict=verdict,
        warnings=warnings,
        fallbacks=stages_of,
        sections=[(title, _runs(blocks)) for title, blocks in joined if blocks],
        styles=_Styles(families),
        charts=sys.modules[__name__],
    )
    return page.encode(errors="backslashreplace")  # data may hold half a surrogate pair
