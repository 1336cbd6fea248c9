"""Parquet and Arrow files to rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from kdhpc.data.readers import BLOCK, RawRow
from kdhpc.data.rows import BadRow, parse_json
from kdhpc.errors import KdhpcError


def table_rows(path: Path) -> Iterator[RawRow]:
    number = 0
    try:
        for batch, position in _batches(path):
            kind = pyarrow.struct(batch.schema)
            for index in range(len(batch)):
                number += 1
                row = batch.slice(index, 1)
                try:
                    value = _plain(row.to_pylist(maps_as_pydicts="lossy")[0], kind)
                except BadRow as error:
                    value = error
                yield RawRow(f"{path}:{number}", value, row.nbytes, position)
    except pyarrow.ArrowException as error:
        raise KdhpcError(f"{path} cannot be read: {error}") from None


def _batches(path: Path) -> Iterator[tuple[Any, float]]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".arrow":
            for batch in pyarrow.ipc.open_stream(file):
                yield batch, file.tell()
            return
        table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
        done, size = 0, path.stat().st_size
        for batch in table.iter_batches(64, use_threads=False):
            done += len(batch)
            yield batch, size * done / table.metadata.num_rows


def _plain(value: Any, kind: Any) -> Any:
    """The value as it was in JSON: Arrow gives each object of a column the keys of all the others, as nulls."""
    if isinstance(value, str):
        return parse_json(value, "a JSON column") if isinstance(kind, pyarrow.JsonType) else value
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {key: _plain(item, kind[key].type) for key, item in value.items() if item is not None}
    inner = getattr(kind, "value_type", None)
    if isinstance(value, list) and inner is not None and not pyarrow.types.is_primitive(inner):
        return [_plain(item, inner) for item in value]
    return value
