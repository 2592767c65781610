"""The SQLite database of fields, products and jobs. Every call may block on the disk."""

import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from sprayerd.errors import SprayerError
from sprayerd.files import get_state_directory
from sprayerd.jobs.documents import Document

FORMAT_VERSION = 1
# A rollback journal, unlike a write-ahead log, can be read on a disk that is full or read-only.
_SCHEMA = """CREATE TABLE IF NOT EXISTS documents (
    kind TEXT NOT NULL, id TEXT NOT NULL, revision TEXT NOT NULL, body TEXT, PRIMARY KEY (kind, id)
)"""


class StoredDocument(NamedTuple):
    kind: str
    id: str
    revision: str  # the greater applies, on every section of a boom
    body: str | None  # JSON; None if it was deleted

    def decode[DocumentT: Document](self, document_type: type[DocumentT]) -> DocumentT | None:
        try:
            return None if self.body is None else msgspec.json.decode(self.body, type=document_type)
        except msgspec.DecodeError as error:
            raise SprayerError(f"the stored {self.kind} {self.id} is damaged: {error}") from error


def create_revision(latest_revision: str) -> str:
    """A Lamport timestamp, with a random suffix that orders concurrent writes."""
    return f"{int(latest_revision[:12] or 0) + 1:012}-{secrets.token_hex(4)}"


def connect_database(path: Path, schema: str) -> sqlite3.Connection:
    """Create the file if it is missing. Reject a newer format."""
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(path)
    try:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise SprayerError(f"{path} has format {version}, and this release reads {FORMAT_VERSION}: update sprayerd")
        if not version:
            connection.executescript(f"{schema}; PRAGMA user_version = {FORMAT_VERSION}")
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def wrap_database_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise SprayerError(f"cannot use {path}: {error}") from error


class JobDatabase:
    """The file is created by the first write."""

    def __init__(self) -> None:
        self.path = get_state_directory().absolute() / "jobs.sqlite3"

    def read_document(self, kind: str, document_id: str) -> StoredDocument | None:
        return next(
            iter(self._select_documents("SELECT * FROM documents WHERE kind = ? AND id = ?", kind, document_id)), None
        )

    def read_all(self, large_kind: str) -> list[StoredDocument]:
        """The bodies of `large_kind` are returned as None."""
        return self._select_documents("SELECT kind, id, revision, iif(kind = ?, NULL, body) FROM documents", large_kind)

    def write_documents(self, documents: Iterable[StoredDocument]) -> None:
        """One durable transaction."""
        with wrap_database_errors(self.path), closing(connect_database(self.path, _SCHEMA)) as connection, connection:
            connection.execute("PRAGMA journal_mode = TRUNCATE")
            connection.executemany("INSERT OR REPLACE INTO documents VALUES (?, ?, ?, ?)", documents)

    def _select_documents(self, query: str, *parameters: str) -> list[StoredDocument]:
        if not self.path.exists():
            return []
        with wrap_database_errors(self.path), closing(connect_database(self.path, _SCHEMA)) as connection:
            return [StoredDocument(*row) for row in connection.execute(query, parameters)]
