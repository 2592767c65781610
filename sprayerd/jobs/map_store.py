"""The live map: a pyramid of Web Mercator tiles for each job, in SQLite. Use each instance on one thread.

A base tile has the cells of `swath`. An overview tile has the fraction of each pixel that is in each class, and is
computed when it is first read after a change below it.
"""

import io
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.overlap.swath import QUALITY_BITS, TILE_PX, ZOOM, Cells, Swath, to_dosed_tile
from sprayerd.core.overlap.tile_raster import TileKey, decode_tile, encode_tile, paint_cells
from sprayerd.files import get_state_directory
from sprayerd.jobs.database import connect_database, wrap_database_errors

MIN_ZOOM = 8
COLOURS = {"missed": "#e8590c", "clean": "#8fbf7f", "sprayed": "#0a5fd0"}  # in the order of `GroundClass`
# A missed strip that is a tenth of a pixel wide must still be visible.
COLOUR_WEIGHTS = np.array([12, 1, 2], np.float32)
_RGB = np.array([list(bytes.fromhex(colour[1:])) for colour in COLOURS.values()], np.float32)
_FRACTIONS_BY_CLASS = 255 * np.eye(4, dtype=np.uint8)[:, 1:]
_SCHEMA = """PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS tiles (
    job_id TEXT NOT NULL, zoom INTEGER NOT NULL, x INTEGER NOT NULL, y INTEGER NOT NULL,
    dosed BLOB, -- of a base tile, for the overlap shut-off
    data BLOB, -- NULL while an overview tile is stale
    PRIMARY KEY (job_id, zoom, x, y)
)"""

TileBounds = tuple[int, int, int, int]  # the first and last column and row of base tiles: left, top, right, bottom


class MapStore:
    def __init__(self) -> None:
        self._path = get_state_directory().absolute() / "maps.sqlite3"

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        return connect_database(self._path, _SCHEMA)

    def paint_swaths(self, job_id: str, swaths: Iterable[Swath]) -> list[TileKey]:
        """Commit durably, and return the base tiles that were painted."""
        tiles: dict[TileKey, Cells] = {}

        def get_tile(key: TileKey) -> Cells:
            if key not in tiles:
                row = self._select_data(job_id, ZOOM, *key)
                tiles[key] = decode_tile(row[0]) if row else np.zeros(TILE_PX**2, np.uint8)
            return tiles[key]

        with wrap_database_errors(self._path), self._connection as connection:
            for swath in swaths:
                paint_cells(*swath.rasterize(), get_tile)
            connection.executemany(
                "INSERT OR REPLACE INTO tiles VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (job_id, ZOOM, *key, encode_tile(to_dosed_tile(cells)), encode_tile(cells))
                    for key, cells in tiles.items()
                ],
            )
            connection.executemany(
                "INSERT INTO tiles VALUES (?, ?, ?, ?, NULL, NULL) "
                "ON CONFLICT DO UPDATE SET data = NULL WHERE data IS NOT NULL",
                {
                    (job_id, zoom, x >> ZOOM - zoom, y >> ZOOM - zoom)
                    for x, y in tiles
                    for zoom in range(MIN_ZOOM, ZOOM)
                },
            )
        return list(tiles)

    def refresh_overviews(self, job_id: str) -> None:
        with wrap_database_errors(self._path), self._connection as connection:
            query = "SELECT x, y FROM tiles WHERE job_id = ? AND zoom = ? AND data IS NULL"
            for x, y in connection.execute(query, (job_id, MIN_ZOOM)).fetchall():
                self._read_fractions(job_id, MIN_ZOOM, x, y)

    def render_tile(self, job_id: str, zoom: int, x: int, y: int) -> bytes | None:
        """Return a PNG, or None if no ground in the tile was covered."""
        from PIL import Image

        with wrap_database_errors(self._path), self._connection:
            fractions = self._read_fractions(job_id, zoom, x, y)
        if fractions is None:
            return None
        weights = fractions * COLOUR_WEIGHTS
        total_weights = weights @ np.ones((3, 1), np.float32)
        pixels = np.concatenate([weights @ _RGB / np.maximum(total_weights, 1), np.minimum(total_weights, 255)], axis=2)
        png = io.BytesIO()
        Image.fromarray(np.rint(pixels).astype(np.uint8)).save(png, "PNG", compress_level=1)
        return png.getvalue()

    def read_bounds(self, job_id: str) -> TileBounds | None:
        if not self._path.exists():
            return None
        query = "SELECT min(x), min(y), max(x), max(y) FROM tiles WHERE job_id = ? AND zoom = ?"
        with wrap_database_errors(self._path):
            bounds: TileBounds = self._connection.execute(query, (job_id, ZOOM)).fetchone()
        return None if bounds[0] is None else bounds

    def read_dosed_tiles(self, job_id: str) -> tuple[tuple[int, int, bytes], ...]:
        """Return the `tiles` of a `GroundCovered` event. It uses a connection of its own."""
        if not self._path.exists():
            return ()
        query = "SELECT x, y, dosed FROM tiles WHERE job_id = ? AND zoom = ?"
        with wrap_database_errors(self._path), closing(connect_database(self._path, _SCHEMA)) as connection:
            return tuple(connection.execute(query, (job_id, ZOOM)))

    def _select_data(self, *key: str | int) -> tuple[bytes] | None:
        query = "SELECT data FROM tiles WHERE job_id = ? AND zoom = ? AND x = ? AND y = ?"
        row: tuple[bytes] | None = self._connection.execute(query, key).fetchone()
        return row

    def _read_fractions(self, job_id: str, zoom: int, x: int, y: int) -> NDArray[np.uint8] | None:
        if not (row := self._select_data(job_id, zoom, x, y)):
            return None
        if zoom == ZOOM:
            return _FRACTIONS_BY_CLASS.take(decode_tile(row[0]) >> QUALITY_BITS, axis=0).reshape(TILE_PX, TILE_PX, 3)
        if row[0]:
            return decode_tile(row[0]).reshape(TILE_PX, TILE_PX, 3)
        quadrants = np.zeros((2, TILE_PX // 2, 2, TILE_PX // 2, 3), np.uint8)
        for down, across in np.ndindex(2, 2):
            if (child := self._read_fractions(job_id, zoom + 1, 2 * x + across, 2 * y + down)) is not None:
                row_sums = np.add(child[::2], child[1::2], dtype=np.uint16)
                quadrants[down, :, across] = (row_sums[:, ::2] + row_sums[:, 1::2] + 2) // 4
        query = "UPDATE tiles SET data = ? WHERE job_id = ? AND zoom = ? AND x = ? AND y = ?"
        self._connection.execute(query, (encode_tile(quadrants), job_id, zoom, x, y))
        return quadrants.reshape(TILE_PX, TILE_PX, 3)
