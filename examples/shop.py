"""Tools for an on-policy arm: a function, and a class whose instance lasts for one episode.

`python -m examples.shop FILE [ROWS]` writes errands for them, each with a recorded solution.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

STOCK = {
    "apples": 8, "candles": 3, "eggs": 12, "forks": 0, "lamps": 2, "lemons": 9,
    "mugs": 5, "pencils": 20, "plates": 4, "socks": 7, "spoons": 0, "towels": 6,
}  # fmt: skip


def stock(item: str) -> int:
    """Counts an item on the shelves.

    Args:
        item: The item's name, in the plural.
    """
    return STOCK.get(item, 0)


class Basket:
    """Its public methods are tools, except those that kdhpc itself calls: `reset` and `success`."""

    def reset(self, row: dict[str, Any]) -> None:
        """`row` has the columns of the job's `data.keep`."""
        self.wanted, self.items = {row["item"]: row["count"]}, {}

    def add(self, item: str, count: int) -> str:
        """Puts some of an item into the basket.

        Args:
            item: The item's name, in the plural.
            count: How many.
        """
        held = self.items.get(item, 0)
        if not 0 < count <= stock(item) - held:
            raise ValueError(f"{stock(item) - held} {item} are left.")  # the student reads this as the result
        self.items[item] = held + count
        return "added"

    def success(self, answer: str) -> bool:
        return self.items == {item: count for item, count in self.wanted.items() if count}


def errand(item: str, asked: int) -> dict[str, Any]:
    """A row whose solution looks up the stock, and then takes as many as it can."""
    count = min(asked, stock(item))
    messages = [{"role": "user", "content": f"Get me {asked} {item}, or as many as there are."}]
    messages += _call("stock", {"item": item}, str(stock(item)))
    if count:
        messages += _call("add", {"item": item, "count": count}, "added")
    answer = f"You asked for {asked} {item}, and your basket has {count}."
    return {"item": item, "count": count, "messages": [*messages, {"role": "assistant", "content": answer}]}


def _call(name: str, arguments: dict[str, Any], result: str) -> list[dict[str, Any]]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": result},
    ]


def write_errands(file: Path, rows: int = 240) -> None:
    from kdhpc.generation.tools import ToolSet

    schemas = [tool.schema for tool in ToolSet(["examples.shop:stock", "examples.shop:Basket"], None).tools.values()]
    wishes = random.Random(0).sample([(item, asked) for item in STOCK for asked in range(1, 21)], rows)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(errand(*wish) | {"tools": schemas}) + "\n" for wish in wishes))


if __name__ == "__main__":
    write_errands(Path(sys.argv[1]), *map(int, sys.argv[2:]))
