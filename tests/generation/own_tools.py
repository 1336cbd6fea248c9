"""Tools as users write them, good and bad."""

import asyncio
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal


def add(a: int, b: int = 1) -> int:
    """Adds two
    numbers.

    Args:
        a: The first,
            at length.
        b (int): The second.

    Returns:
        Their sum.
    """
    return a + b


async def echo(schema: str, times: Literal[1, 2, 5000] = 1) -> str:
    await asyncio.sleep(0)
    return schema * times


def dice() -> list:
    return [random.random(), *{"a", "b", "c"}]


def meet(folder: str, name: str, others: int) -> str:
    """Returns only once the others are running too."""
    Path(folder, name).touch()
    while len(os.listdir(folder)) <= others:
        time.sleep(0.01)
    return name


def misbehave(how: str, note: str = "") -> str:
    if note:
        Path(note).write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    if how == "sleep":
        time.sleep(600)
    while how == "spin":
        try:  # noqa: SIM105
            time.sleep(600)
        except BaseException:
            pass
    if how == "hold":
        sum(range(10**15))  # never lets go of the interpreter
    if how == "exit":
        sys.exit(3)
    if how == "crash":
        os._exit(3)
    raise KeyError(how)


def untyped(a):
    return a


def ends_in_digit(row, answer):
    return bool(re.search(r"\d$", answer)) if row["goal"] else 1 / 0


def is_polite(row, answer):
    return "stupid" not in answer


class Counter:
    def reset(self, row):
        self.total, self.goal, self.log = 0, row["goal"], row.get("log")
        if self.goal < 0:
            raise ValueError("no such goal")

    def bump(self, by: int) -> int:
        """Adds to the total."""
        self.total += by
        return self.total

    def nap(self) -> None:
        time.sleep(600)

    def success(self, answer):
        return self.total == self.goal

    def close(self):
        if self.log:
            with open(self.log, "a") as file:
                print(self.total, file=file)
