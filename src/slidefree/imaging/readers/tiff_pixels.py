"""Regions of a TIFF series, decoded a tile or strip at a time. It needs neither zarr nor a memory map."""

import math
import threading
import weakref
from typing import Any

import numpy as np
import tifffile

from slidefree.errors import InputError
from slidefree.imaging.image import Level
from slidefree.imaging.readers.chunks import ChunkCache
from slidefree.imaging.readers.layout import Layout, check_decoded_size

RAW_STRIP_BYTES = 1 << 20


class OpenTiff:
    """An open file, closed when the last image that reads it is dropped."""

    def __init__(self, file: tifffile.TiffFile) -> None:
        self.file = file
        self.lock = threading.Lock()  # tifffile shares one file position between its readers.
        weakref.finalize(self, file.close)


class SeriesPixels:
    """One pyramid level of a series. A plane is a page, or one sample of a page with separate samples."""

    def __init__(self, tiff: OpenTiff, series: Any, layout: Layout) -> None:
        self.tiff, self.series, self.key = tiff, series, series.keyframe
        self.separate, page_depth, self.height, self.width, self.samples = self.key.shaped
        self.dtype = self.key.dtype
        shape = series.shape
        leading = shape[: layout.axes.index("Y")]
        if page_depth > 1 or shape[len(leading) : len(leading) + 2] != (self.height, self.width):
            raise InputError(f"{tiff.file.filehandle.path}: its pages are not Y by X planes. Save it as OME-TIFF.")
        self.layout, self.planes = layout, np.arange(math.prod(leading)).reshape(leading)
        self.row_bytes = self.width * self.samples * self.dtype.itemsize
        # Plain bytes can be cut anywhere, even if the file stores a whole slide as one strip.
        self.raw = self.key.is_final and not self.key.is_tiled
        if self.raw:
            self.chunk = max(1, RAW_STRIP_BYTES // self.row_bytes), self.width
        elif self.key.is_tiled:
            self.chunk = self.key.tilelength, self.key.tilewidth
        else:
            self.chunk = min(self.key.rowsperstrip, self.height), self.width
        check_decoded_size(tiff.file.filehandle.path, (*self.chunk, self.samples), self.dtype.itemsize)

    def level(self) -> Level:
        return ChunkCache(self.height, self.width, self.chunk, self.decode).level()

    def decode(self, z: int, rows: slice, columns: slice) -> np.ndarray:
        index = self.layout.index(z, rows, columns)
        planes = np.ravel(self.planes[index[: self.planes.ndim]]).tolist()
        parts = [self._raw(plane, rows) if self.raw else self._segment(plane, rows, columns) for plane in planes]
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
        return pixels[..., z : z + 1] if "Z" in self.layout.axes[self.planes.ndim :] else pixels

    def _page(self, plane: int) -> Any:
        with self.tiff.lock:
            page = self.series[plane // self.separate]
        if page is None:
            raise ValueError(f"plane {plane} is missing")
        return page

    def _bytes(self, page: Any, offset: int, count: int) -> bytes:
        with self.tiff.lock:
            handle = page.parent.filehandle
            handle.open()  # tifffile closes the other files of a multi-file OME-TIFF after parsing them.
            handle.seek(offset)
            data = bytes(handle.read(count))
            if page.parent is not self.tiff.file:
                handle.close()
        if len(data) < count:
            raise ValueError("the file ends before its pixels do")
        return data

    def _raw(self, plane: int, rows: slice) -> np.ndarray:
        if self.series.is_truncated:  # ImageJ describes only the first page of a stack over 4 GB.
            page, planes_before = self.key, plane
        else:
            page, planes_before = self._page(plane), plane % self.separate
        offset = page.dataoffsets[0] + (planes_before * self.height + rows.start) * self.row_bytes
        data = self._bytes(page, offset, (rows.stop - rows.start) * self.row_bytes)
        stored = self.dtype.newbyteorder(page.parent.byteorder)
        return np.frombuffer(data, stored).reshape(-1, self.width, self.samples)

    def _segment(self, plane: int, rows: slice, columns: slice) -> np.ndarray:
        page, (height, width) = self._page(plane), self.chunk
        down, across = math.ceil(self.height / height), math.ceil(self.width / width)
        index = ((plane % self.separate) * down + rows.start // height) * across + columns.start // width
        size = rows.stop - rows.start, columns.stop - columns.start
        if not page.databytecounts[index]:  # A sparse file leaves out the tiles that were never scanned.
            blank = 255 if self.samples == 3 and self.dtype == np.uint8 else 0
            return np.full((*size, self.samples), blank, self.dtype)
        data = self._bytes(page, page.dataoffsets[index], page.databytecounts[index])
        # libjpeg would finish a cut-off tile in grey and only warn.
        if self.key.compression == tifffile.COMPRESSION.JPEG and not data.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise ValueError(f"the JPEG tile at x={columns.start}, y={rows.start} is damaged")
        tables = page.jpegtables or self.key.jpegtables
        segment = page.keyframe.decode(data, index, jpegtables=tables, jpegheader=self.key.jpegheader)[0]
        return np.asarray(segment[0, : size[0], : size[1]])
