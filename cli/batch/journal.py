"""Keeps a batch's answers on disk as they come, in any order, so that a stopped batch can go on.

It is an SQLite file beside the output, and docs/formats.md describes it. Each run writes the output anew from it, so a
kill in the middle of a row costs nothing.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dspark.cli.batch.answers import Answer
from dspark.cli.batch.inputs import Row
from dspark.runtime.errors import DsparkError
from dspark.runtime.files import sha256_of

VERSION = 1
TABLES = f"""
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS answers (number INTEGER PRIMARY KEY, row_hash TEXT, failed INTEGER, answer TEXT);
CREATE TEMP TABLE rows (number INTEGER PRIMARY KEY, row_hash TEXT, row TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""
START_OVER = "To start over, delete it. To keep it, name another file after -o."


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.batch")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Journal:
    def __init__(self, database: sqlite3.Connection, output: Path) -> None:
        self._database, self._output = database, output
        self._rows_hash = ""
        self.total = 0

    @property
    def is_unused(self) -> bool:
        return not self._facts()

    def read_input(self, rows: Iterable[Row]) -> None:
        """Copies the rows to a temporary table, so that an input which changes meanwhile does no harm."""
        with self._database:
            for number, row in enumerate(rows, 1):
                text = json.dumps(row)
                self._database.execute("INSERT INTO rows VALUES (?, ?, ?)", (number, _hash(text), text))
                self.total, self._rows_hash = number, _hash(self._rows_hash + text)

    def is_finished(self, job: dict[str, object]) -> bool:
        """Refuses an output that this job did not leave as it is."""
        output, facts = self._output, self._facts()
        if not self._has_output():
            return False
        if not facts:
            raise DsparkError(f"{output} exists, and is not from a batch that can go on.", START_OVER)
        if changed := [name for name, value in self._hashed(job).items() if facts.get(name) != value]:
            raise DsparkError(f"{output} holds the answers for another {' and '.join(changed)}.", START_OVER)
        if "output hash" in facts and facts["output hash"] != sha256_of(output):
            raise DsparkError(f"{output} has been changed since the batch wrote it.", START_OVER)
        if facts.get("finished rows", self._rows_hash) != self._rows_hash:
            raise DsparkError(f"{output} is finished, and the input has changed since.", START_OVER)
        return "finished rows" in facts

    def begin(self, job: dict[str, object]) -> int:
        """Keeps the good answers of rows that are still the same, and returns their number."""
        with self._database:
            self._database.execute(
                "DELETE FROM answers WHERE ? OR failed"
                " OR row_hash IS NOT (SELECT row_hash FROM rows WHERE rows.number = answers.number)",
                [not self._has_output()],
            )
            self._database.execute("DELETE FROM facts")
            self._database.executemany("INSERT INTO facts VALUES (?, ?)", self._hashed(job).items())
        return int(self._database.execute("SELECT count(*) FROM answers").fetchone()[0])

    def unanswered(self) -> Iterator[tuple[int, Row]]:
        query = (
            "SELECT number, row FROM rows WHERE number > ?"
            " AND NOT EXISTS (SELECT 1 FROM answers WHERE answers.number = rows.number) ORDER BY number LIMIT 1"
        )
        number = 0
        while found := self._database.execute(query, [number]).fetchone():
            number = found[0]
            yield number, Row(*json.loads(found[1]))

    def record(self, answers: dict[int, Answer]) -> None:
        with self._database:
            self._database.executemany(
                "INSERT INTO answers SELECT number, row_hash, ?, ? FROM rows WHERE number = ?",
                [(bool(answer.error), json.dumps(answer), number) for number, answer in answers.items()],
            )

    def answered(self, number: int) -> tuple[Row, Answer] | None:
        query = "SELECT row, answer FROM rows JOIN answers USING (number) WHERE number = ?"
        found = self._database.execute(query, [number]).fetchone()
        return (Row(*json.loads(found[0])), Answer(*json.loads(found[1]))) if found else None

    def end(self, is_finished: bool) -> None:
        """Notes how the output was left. A finished batch keeps no second copy of its answers."""
        if not self._database.execute("SELECT 1 FROM answers LIMIT 1").fetchone():
            # Nothing is worth keeping, and the command that corrects a mistake should not find its way blocked.
            self._output.unlink()
            with self._database:
                self._database.execute("DELETE FROM facts")
            return
        facts = {"output hash": sha256_of(self._output)} | ({"finished rows": self._rows_hash} if is_finished else {})
        with self._database:
            self._database.executemany("INSERT INTO facts VALUES (?, ?)", facts.items())
            self._database.execute("DELETE FROM answers WHERE ?", [is_finished])
        if is_finished:
            self._database.execute("VACUUM")

    def _has_output(self) -> bool:
        """An empty file is only worth keeping if a stopped run of ours left it."""
        if not self._output.exists():
            return False
        facts = self._facts()
        return bool(self._output.stat().st_size or (facts and "finished rows" not in facts))

    def _facts(self) -> dict[str, str]:
        return dict(self._database.execute("SELECT name, value FROM facts"))

    @staticmethod
    def _hashed(job: dict[str, object]) -> dict[str, str]:
        return {name: _hash(json.dumps(value)) for name, value in job.items()}


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    """Only one process at a time can hold it."""
    path, is_unused = journal_path(output), False
    path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            if database.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                raise DsparkError(f"{path} was written by a later version of dspark.", "Upgrade dspark.")
            database.executescript(TABLES)
            journal = Journal(database, output)
            try:
                yield journal
            finally:
                is_unused = journal.is_unused
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise DsparkError(f"Another batch is writing {output}.", "Wait for it, or stop it.") from error
        raise DsparkError(
            f"Cannot keep the batch's progress in {path}: {error}.",
            f"If the disk is full, free some space. If the file is damaged, delete it and {output.name}.",
        ) from error
    finally:
        if is_unused:
            path.unlink()
