"""Reads and writes records: small JSON files that carry the number of their format.

A file from a newer release is neither damaged nor missing, and must not be treated as either:

- To read one file, call `read_record` and let `NewerFormatError` reach the user.
- To list many, call `read_each`. Show the result's `notices` beside its `records`, so that one newer file neither
  hides the others nor disappears without a word.
- To delete old files, delete only what `read_each` has read, or ask `is_newer` first. Keep all that belongs to a
  newer record, because this release cannot tell whether it is still needed.
- For a format that is not JSON, pass its number to `check_format`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from ray_notebook.errors import RayNotebookError
from ray_notebook.host.files import read_json, write_json

T = TypeVar("T")
Source = TypeVar("Source")


class NewerFormatError(RayNotebookError):
    """An error for data that a newer release wrote. `where` is its path, or a phrase such as "This config"."""

    def __init__(self, where: Path | str) -> None:
        super().__init__(where)  # Pickle rebuilds an exception from these arguments.
        self.where = where

    def __str__(self) -> str:
        return f"{self.where} was written by a newer ray-notebook. Upgrade this one to use it, and restart kernels."


def check_format(found: object, version: int, where: Path | str) -> None:
    """Raise `NewerFormatError` if the format number `found` is above `version`, the newest that the caller reads."""
    if isinstance(found, int) and found > version:
        raise NewerFormatError(where)


def read_record(path: Path, version: int, *, key: str = "format", strict: bool = False) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if the file is missing or damaged.

    Raises `NewerFormatError` if the number under `key` is above `version`. With `strict`, a file whose number is
    missing or otherwise differs from `version` counts as damaged.
    """
    data = read_json(path)
    if data is None:
        return None
    check_format(data.get(key), version, path)
    return None if strict and data.get(key) != version else data


def write_record(
    path: Path, version: int, fields: Mapping[str, Any], *, key: str = "format", durable: bool = False
) -> None:
    """Replace `path` in one step with `fields` and the format number. With `durable` it survives a power cut."""
    write_json(path, {key: version, **fields}, durable=durable)


def is_newer(path: Path, version: int, *, key: str = "format") -> bool:
    """Return whether a newer release wrote the record in `path`, so that it must not be deleted or replaced."""
    try:
        read_record(path, version, key=key)
    except NewerFormatError:
        return True
    return False


@dataclass(frozen=True)
class RecordListing(Generic[T]):
    """The records that could be read, and one error for each that a newer release wrote."""

    records: list[T]
    newer: list[NewerFormatError]
    untrusted: list[str] = field(default_factory=list)
    """One message for each record that another user could have written."""

    @property
    def notices(self) -> list[str]:
        """Return one message for the user about each record that was left out."""
        return [*map(str, self.newer), *self.untrusted]


def read_each(sources: Iterable[Source], read: Callable[[Source], T | None]) -> RecordListing[T]:
    """Call `read` on each source in order. None is skipped, and a `NewerFormatError` is collected, not raised."""
    listing: RecordListing[T] = RecordListing([], [])
    for source in sources:
        try:
            record = read(source)
        except NewerFormatError as error:
            listing.newer.append(error)
        else:
            if record is not None:
                listing.records.append(record)
    return listing
