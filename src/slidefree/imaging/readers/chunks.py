"""Regions assembled from stored chunks, each decoded once."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from slidefree.imaging.image import Level

MIN_CACHE_BYTES, MAX_CACHE_BYTES = 32 << 20, 1 << 30


class ChunkCache:
    """Keeps the chunk rows that a sweep from left to right and top to bottom will come back to."""

    def __init__(
        self, height: int, width: int, chunk: tuple[int, int], decode: Callable[[int, slice, slice], np.ndarray]
    ) -> None:
        """`decode(z, rows, columns)` gives the (h, w, C) pixels of one whole chunk."""
        self.height, self.width, self.chunk, self.decode = height, width, chunk, decode
        self._chunks: OrderedDict[tuple[int, int, int], Future[np.ndarray]] = OrderedDict()
        self._capacity = 2
        self._lock = threading.Lock()

    def level(self) -> Level:
        return Level(self.height, self.width, self.read)

    def read(self, z: int, rows: slice, columns: slice) -> np.ndarray:
        height, width = self.chunk
        tops = range(rows.start - rows.start % height, rows.stop, height)
        lefts = range(columns.start - columns.start % width, columns.stop, width)
        region = None
        for top in tops:
            for left in lefts:
                chunk = self._chunk(z, top, left)
                if region is None:
                    self._reserve(len(tops), height * width * chunk.shape[2] * chunk.itemsize)
                    size = rows.stop - rows.start, columns.stop - columns.start
                    region = np.empty((*size, chunk.shape[2]), chunk.dtype)
                y, x = max(top, rows.start), max(left, columns.start)
                part = chunk[y - top : rows.stop - top, x - left : columns.stop - left]
                region[y - rows.start :, x - columns.start :][: len(part), : part.shape[1]] = part
        assert region is not None
        return region

    def _reserve(self, chunk_rows: int, chunk_bytes: int) -> None:
        sweep = (chunk_rows + 1) * -(-self.width // self.chunk[1])
        wanted = min(max(sweep, MIN_CACHE_BYTES // chunk_bytes), MAX_CACHE_BYTES // chunk_bytes)
        self._capacity = max(self._capacity, wanted)

    def _chunk(self, z: int, top: int, left: int) -> np.ndarray:
        key = z, top, left
        with self._lock:
            mine = key not in self._chunks
            future = self._chunks[key] = Future() if mine else self._chunks.pop(key)
            while len(self._chunks) > self._capacity:
                self._chunks.popitem(last=False)
        if mine:  # Other threads that want this chunk wait for it and do not decode it again.
            rows = slice(top, min(top + self.chunk[0], self.height))
            columns = slice(left, min(left + self.chunk[1], self.width))
            try:
                future.set_result(self.decode(z, rows, columns))
            except BaseException as error:
                future.set_exception(error)
        return future.result()
