"""What is found about each answer. It is kept on disk, as a log may have any length."""

import json
import sqlite3
from collections.abc import Iterator
from enum import StrEnum
from hashlib import sha256
from typing import Any

Entry = dict[str, Any]


class Kind(StrEnum):
    """The values are the keys of `--json`."""

    VERDICT = "answers"
    SKIPPED = "skipped"
    VOTE = "votes"
    UNSCORED = "unscored"


class Ledger:
    def __init__(self) -> None:
        # Without a name, this is a temporary file with a cache of 2 MB.
        self._db = sqlite3.connect("")
        self._db.executescript(
            """
            create table seen (digest primary key) without rowid;
            create table entries (kind, record, choice, cause, entry);
            create index in_order on entries (kind, record, choice);
            """
        )
        self.num_repeats = 0

    def close(self) -> None:
        self._db.close()

    def is_new(self, *key: Any) -> bool:
        digest = sha256(json.dumps(key, sort_keys=True).encode()).digest()
        added = self._db.execute("insert or ignore into seen values (?)", [digest])
        self.num_repeats += not added.rowcount
        return bool(added.rowcount)

    def add(self, kind: Kind, record: int, choice: int | None, entry: Entry) -> None:
        text = json.dumps({"record": record, "choice": choice} | entry, allow_nan=False)
        order = float(choice or 0)  # A log's index may be beyond SQLite's integers.
        row = kind.value, record, order, json.dumps(entry.get("cause")), text
        self._db.execute("insert into entries values (?, ?, ?, ?, ?)", row)

    def entries(self, kind: Kind, cause: str | None = None) -> Iterator[Entry]:
        """In the log's order."""
        query = "select entry from entries where kind = ? and (? or cause = ?)"
        values = kind.value, cause is None, json.dumps(cause)
        rows = self._db.execute(f"{query} order by record, choice", values)
        return (json.loads(text) for (text,) in rows)

    def causes(self, kind: Kind, most: int) -> list[tuple[str, int]]:
        """The commonest, with their counts."""
        rows = self._db.execute(
            "select cause, count(*) from entries where kind = ? group by cause "
            "order by 2 desc, min(record) limit ?",
            (kind.value, most),
        )
        return [(json.loads(cause), count) for cause, count in rows]
