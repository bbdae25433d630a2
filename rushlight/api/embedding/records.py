"""One text of a bulk job, and the files that its vectors may go to. The command line needs these before NumPy."""

from pathlib import Path
from typing import Any, NamedTuple

JSON_SUFFIXES = (".jsonl", ".ndjson")


class Record(NamedTuple):
    text: Any  # from Python, it may also be a list of ids
    line: int
    place: str  # for messages
    carried: dict[str, Any]  # {"id": ...} where the record has one


def can_hold_vectors(path: Path) -> bool:
    return path.suffix.lower() in (".npy", *JSON_SUFFIXES) and (path.is_file() or not path.exists())
