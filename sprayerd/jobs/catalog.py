"""The job database for the service process's event loop: reads come from memory, and writes run on a thread."""

import asyncio
import hashlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from sprayerd.errors import SprayerError
from sprayerd.jobs.database import JobDatabase, StoredDocument, create_revision
from sprayerd.jobs.documents import DOCUMENT_TYPES, Document, FieldShapes

MAX_DOCUMENT_COUNT = 20_000  # of each kind

Key = tuple[str, str]  # kind and ID


class Catalog:
    def __init__(self) -> None:
        self.is_loaded = False
        self.revision = ""  # changes with any document but a job's progress
        self.shared_digest = ""  # equal on sections that have the same shared documents
        self._database, self._write_lock = JobDatabase(), asyncio.Lock()
        self._revisions: dict[Key, str] = {}
        self._documents: dict[str, dict[str, Document]] = {kind: {} for kind in DOCUMENT_TYPES}

    async def load(self) -> None:
        self._update_cache(_decode_documents(await asyncio.to_thread(self._database.read_all, FieldShapes.kind)))
        self.is_loaded = True

    def get_document[DocumentT: Document](self, document_type: type[DocumentT], document_id: str) -> DocumentT | None:
        document = self._documents[document_type.kind].get(document_id)
        return document if isinstance(document, document_type) else None

    def list_documents[DocumentT: Document](self, document_type: type[DocumentT]) -> list[DocumentT]:
        return [item for item in self._documents[document_type.kind].values() if isinstance(item, document_type)]

    def get_revision(self, document_type: type[Document], document_id: str) -> str:
        return self._revisions.get((document_type.kind, document_id), "")

    async def read_shapes(self, field_id: str) -> FieldShapes:
        def read_document() -> FieldShapes | None:
            stored = self._database.read_document(FieldShapes.kind, field_id)
            return stored.decode(FieldShapes) if stored else None

        return await asyncio.to_thread(read_document) or FieldShapes(id=field_id)

    async def save(self, *documents: Document, deleted: Iterable[Key] = ()) -> None:
        """Store all the changes or none."""
        for document in documents:
            is_new = (document.kind, document.id) not in self._revisions
            if is_new and len(self._documents[document.kind]) >= MAX_DOCUMENT_COUNT:
                raise SprayerError(f"there are already {MAX_DOCUMENT_COUNT:,} of kind {document.kind}")
        async with self._write_lock:
            revision = create_revision(max(self._revisions.values(), default=""))
            changes: list[tuple[StoredDocument, Document | None]] = [
                (StoredDocument(document.kind, document.id, revision, msgspec.json.encode(document).decode()), document)
                for document in documents
            ]
            await self._write_changes(changes + [(StoredDocument(*key, revision, None), None) for key in deleted])

    def list_shared_revisions(self) -> dict[Key, str]:
        return {key: revision for key, revision in self._revisions.items() if DOCUMENT_TYPES[key[0]].is_shared}

    async def read_newer(self, revisions: Mapping[Key, str], max_bytes: int) -> list[StoredDocument]:
        """Return the shared documents that are newer than `revisions`, oldest first, until `max_bytes` is passed."""
        newer = [(revision, key) for key, revision in self.list_shared_revisions().items()]
        keys = [key for revision, key in sorted(newer) if revision > revisions.get(key, "")]

        def read_documents() -> list[StoredDocument]:
            documents, size_bytes = [], 0
            for key in keys:
                if size_bytes < max_bytes and (stored := self._database.read_document(*key)):
                    documents.append(stored)
                    size_bytes += len(stored.body or "")
            return documents

        return await asyncio.to_thread(read_documents)

    async def merge(self, documents: Sequence[StoredDocument]) -> None:
        """Store those of another section's documents that are newer."""
        async with self._write_lock:
            newer = [
                stored
                for stored in documents
                if stored.kind in DOCUMENT_TYPES
                and DOCUMENT_TYPES[stored.kind].is_shared
                and stored.revision[:12].isdecimal()
                and stored.revision > self._revisions.get(stored[:2], "")
            ]
            if newer:
                await self._write_changes(_decode_documents(newer))

    async def _write_changes(self, changes: Sequence[tuple[StoredDocument, Document | None]]) -> None:
        await asyncio.to_thread(self._database.write_documents, [stored for stored, _ in changes])
        self._update_cache(changes)

    def _update_cache(self, changes: Sequence[tuple[StoredDocument, Document | None]]) -> None:
        for stored, document in changes:
            self._revisions[stored[:2]] = stored.revision
            self._documents[stored.kind].pop(stored.id, None)
            if document and stored.kind != FieldShapes.kind:
                self._documents[stored.kind][stored.id] = document
        if not changes or any(stored.kind != "progress" for stored, _ in changes):
            self.shared_digest = _compute_digest(self.list_shared_revisions())
            self.revision = _compute_digest(
                {key: value for key, value in self._revisions.items() if key[0] != "progress"}
            )


def _decode_documents(documents: Iterable[StoredDocument]) -> list[tuple[StoredDocument, Document | None]]:
    return [(stored, stored.decode(DOCUMENT_TYPES[stored.kind])) for stored in documents]


def _compute_digest(revisions: Mapping[Key, str]) -> str:
    return hashlib.sha256(repr(sorted(revisions.items())).encode()).hexdigest()[:16]
