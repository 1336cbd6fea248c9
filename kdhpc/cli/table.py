"""report.json as a table in the terminal."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from kdhpc.files import read_json


def print_report(path: Path) -> None:
    arms = read_json(path)["arms"]
    metrics = list(dict.fromkeys(name for row in arms.values() for name in row if "/" not in name))
    table = Table("arm", *metrics, box=box.SIMPLE_HEAD)
    for name, row in arms.items():
        table.add_row(name, *(f"{row[metric]:.4f}" if metric in row else "" for metric in metrics))
    Console(markup=False, highlight=False).print(table)
