"""Writing chat rows as a Parquet file that verl's own dataset class can read."""

import json
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.exports.chats import Json, arguments_of

try:
    import pyarrow
    import pyarrow.parquet
except ImportError:
    raise UnsupportedError(
        "verl-sft is Parquet, which needs pyarrow. Install pytest-benchflow[parquet]."
    ) from None


def write_parquet(rows: list[Json], target: Path) -> list[str]:
    """Write the rows to `target`, and return notes for the user on what had to be stored as JSON text.

    A Parquet column has one shape, and pads objects with nulls, which a model would then learn to write. So
    tool arguments and tool schemas are objects only where they all have one shape, and else JSON text.
    """
    # Copies, since the calls and tools in them are changed in place.
    rows = [json.loads(to_json(row)) for row in rows]
    calls: list[Json] = []
    tools: list[Json] = []
    for row in rows:
        for message in row["messages"]:
            calls += message.get("tool_calls", ())
        tools += [tool["function"] for tool in row["tools"] if "parameters" in tool.get("function", ())]
    notes = []
    arguments = [arguments_of(call) for call in calls]
    if _survives_parquet(arguments):
        for call, value in zip(calls, arguments, strict=True):
            call["function"]["arguments"] = value
    else:
        notes.append("Tool arguments differ in shape, so they are stored as JSON text.")
    if not _survives_parquet([tool["parameters"] for tool in tools]):
        for tool in tools:
            tool["parameters"] = json.dumps(tool["parameters"], ensure_ascii=False)
        notes.append("Tools' parameters differ in shape, so they are stored as JSON text.")
    column_names = dict.fromkeys(name for row in rows for name in row)
    if not any(row["tools"] for row in rows):
        del column_names["tools"]
    pyarrow.parquet.write_table(
        pyarrow.table({name: [row.get(name) for row in rows] for name in column_names}), target
    )
    return notes


def _survives_parquet(values: list[Any]) -> bool:
    """Whether a Parquet column gives the values back exactly, which it does if they all have one shape."""
    try:
        table = pyarrow.table({"value": values})
        pyarrow.parquet.write_table(table, pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError):
        return False
    return json.dumps(table["value"].to_pylist(), sort_keys=True) == json.dumps(values, sort_keys=True)
