"""A sparse raster on the pixel grid of `swath`. Only the most recently used tiles are uncompressed."""

from collections.abc import Callable, Iterator
from compression import zstd

import numpy as np
from numpy.typing import NDArray

from sprayerd.core.overlap.swath import TILE_PX, Cells, Pixels

MAX_UNCOMPRESSED_TILE_COUNT = 48

TileKey = tuple[int, int]  # column and row


def encode_tile(cells: Cells) -> bytes:
    return zstd.compress(cells.tobytes())


def decode_tile(data: bytes) -> Cells:
    """Return the cells as a flat, writable array."""
    return np.frombuffer(bytearray(zstd.decompress(data)), np.uint8)


def split_by_tile(points: Pixels) -> Iterator[tuple[TileKey, NDArray[np.bool_], NDArray[np.int64]]]:
    """Yield each tile that `points` touch, the mask of those points, and their indices in the flat tile."""
    if not points.size:
        return
    (columns, x_px), (rows, y_px) = (np.divmod(axis.astype(np.int64), TILE_PX) for axis in (points.real, points.imag))
    indices = y_px * TILE_PX + x_px
    for column in range(columns.min(), columns.max() + 1):
        for row in range(rows.min(), rows.max() + 1):
            if (mask := (columns == column) & (rows == row)).any():
                yield (column, row), mask, indices[mask]


def paint_cells(points: Pixels, cells: Cells, get_tile: Callable[[TileKey], Cells]) -> None:
    """Each pixel keeps its maximum, so painting is idempotent and independent of order."""
    for key, mask, indices in split_by_tile(points):
        np.maximum.at(get_tile(key), indices, cells[mask])


class TileRaster:
    def __init__(self) -> None:
        self.compressed_tiles: dict[TileKey, bytes] = {}
        self._tiles: dict[TileKey, Cells] = {}  # least recently used first

    def paint(self, points: Pixels, cells: Cells) -> None:
        paint_cells(points, cells, self._get_tile)

    def sample(self, points: Pixels) -> Cells:
        cells = np.zeros(points.shape, np.uint8)
        for key, mask, indices in split_by_tile(points):
            if key in self._tiles or key in self.compressed_tiles:
                cells[mask] = self._get_tile(key)[indices]
        return cells

    def _get_tile(self, key: TileKey) -> Cells:
        if (tile := self._tiles.pop(key, None)) is None:
            data = self.compressed_tiles.pop(key, None)
            tile = decode_tile(data) if data else np.zeros(TILE_PX**2, np.uint8)
            if len(self._tiles) >= MAX_UNCOMPRESSED_TILE_COUNT:
                oldest_key = next(iter(self._tiles))
                self.compressed_tiles[oldest_key] = encode_tile(self._tiles.pop(oldest_key))
        self._tiles[key] = tile
        return tile
