"""The account of every row that was read: none disappears unseen."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from kdhpc.data.rows import shown
from kdhpc.errors import KdhpcError

LISTING = "dropped.jsonl"
BAD, FILTERED, CUT = "bad row", "filtered by where", "cut at max_tokens"
MOST_SHOWN = 12


class Unmatched(NamedTuple):
    """What a row has in place of what `where` asks for."""

    columns: list[str]
    values: dict[str, str]


class Ledger:
    def __init__(self, listing: IO[str], bad_share: float) -> None:
        self._listing, self._bad_share = listing, bad_share
        self.read = self._kept = self._cut = self._repeated = 0
        self._dropped: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()
        self._first_bad: list[str] = []
        self._begin_source()

    def _begin_source(self) -> None:
        self._matched = 0
        self._columns: dict[str, None] | None = None
        self._values: dict[str, Counter[str]] = defaultdict(Counter)

    def count(self, unmatched: Unmatched | None) -> None:
        self.read += 1
        if unmatched is None:
            self._matched += 1
        elif not self._matched:
            self._columns = (self._columns or {}) | dict.fromkeys(unmatched.columns[:100])
            for name, value in unmatched.values.items():
                if value in self._values[name] or len(self._values[name]) < 1000:
                    self._values[name][value] += 1

    def keep(self, place: str, copies: int, cut: bool, notes: Sequence[str]) -> None:
        self._kept += 1
        self._repeated += copies - 1
        self._notes.update(notes)
        if cut:
            self._cut += 1
            self._list(place, CUT)

    def drop(self, place: str, reason: str, cause: str = "") -> None:
        if reason == BAD and not self._bad_share:
            raise KdhpcError(f"{place}: {cause.rstrip('.')}. (`data.skip_bad_rows: 0.01` would skip up to 1% of rows.)")
        if reason == BAD and len(self._first_bad) < 5:
            self._first_bad.append(f"{place}: {cause}")
        self._dropped[reason] += 1
        self._list(place, reason, cause)

    def _list(self, place: str, reason: str, cause: str = "") -> None:
        self._listing.write(
            json.dumps({"source": place, "reason": reason} | ({"cause": cause} if cause else {})) + "\n"
        )

    def end_source(self, name: str, where: dict[str, Any]) -> None:
        if self._matched:
            return self._begin_source()
        if self._columns is None:
            raise KdhpcError(f"{name} holds no rows.")
        if absent := [column for column in where if column not in self._values]:
            raise KdhpcError(
                f"data.where: {name} has no column '{absent[0]}'. Its columns: {', '.join(self._columns)}."
            )
        lines = [f"data.where keeps no row of {name}. The values there, with their numbers of rows:"]
        for column, wanted in where.items():
            found = ", ".join(f"{value} ({count:,})" for value, count in self._values[column].most_common(MOST_SHOWN))
            lines.append(f"{column}: {found}; asked for: {shown(wanted)}")
        raise KdhpcError("\n  ".join(lines))

    def end(self) -> None:
        bad, wanted = self._dropped[BAD], self.read - self._dropped[FILTERED]
        if bad / wanted > self._bad_share:
            heading = f"{bad:,} of {wanted:,} rows are bad, and `data.skip_bad_rows` allows {self._bad_share:g}:"
            raise KdhpcError("\n  ".join([heading, *self._first_bad]))
        if not self._kept:
            raise KdhpcError(f"No row is left of {self.read:,}. Dropped: {self.reasons()}.")

    def reasons(self) -> str:
        return ", ".join(f"{count:,} {reason}" for reason, count in self._dropped.most_common())

    def statistics(self) -> dict[str, Any]:
        counts = {"read": self.read, "kept": self._kept, "cut": self._cut, "repeated": self._repeated}
        return counts | {"dropped": dict(self._dropped.most_common()), "notes": dict(self._notes.most_common())}
