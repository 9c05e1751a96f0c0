"""Regions of a TIFF series, decoded a tile or strip at a time. It needs neither zarr nor a memory map."""

import math
import threading
import weakref
from importlib.util import find_spec
from typing import Any

import numpy as np
import tifffile

from slidefree.errors import InputError
from slidefree.imaging.image import Level
from slidefree.imaging.readers.chunks import ChunkCache
from slidefree.imaging.readers.layout import Layout, check_decoded_size

RAW_STRIP_BYTES = 1 << 20
END_OF_IMAGE = b"\xff\xd9"
# Adobe's marker for channels that are stored as RGB, which in a TIFF only a tag tells.
UNTRANSFORMED = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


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
        simple = self.dtype == np.uint8 and self.samples in (1, 3) and self.separate == 1 and not self.key.jpegheader
        self.plain_jpeg = simple and find_spec("simplejpeg") is not None  # A minimal environment lacks it.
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
        tables = page.jpegtables or self.key.jpegtables
        if self.key.compression == tifffile.COMPRESSION.JPEG:
            try:
                if not data.rstrip(b"\0").endswith(END_OF_IMAGE):
                    raise ValueError("it is cut short")
                if self.plain_jpeg:
                    return _strict_jpeg(data, tables, self.key.photometric)[: size[0], : size[1]]
            except ValueError as error:
                raise ValueError(f"the JPEG tile at x={columns.start}, y={rows.start} is damaged: {error}") from None
        segment = page.keyframe.decode(data, index, jpegtables=tables, jpegheader=self.key.jpegheader)[0]
        return np.asarray(segment[0, : size[0], : size[1]])


def _strict_jpeg(data: bytes, tables: bytes | None, photometric: int) -> np.ndarray:
    """tifffile's decoder drops libjpeg's warnings, and would finish a damaged tile with wrong pixels."""
    import simplejpeg

    colour = photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
    marker = UNTRANSFORMED if photometric == tifffile.PHOTOMETRIC.RGB else b""
    stream = b"".join([data[:2], marker, (tables or b"")[2:-2], data[2:]])
    return np.asarray(simplejpeg.decode_jpeg(stream, "RGB" if colour else "GRAY", strict=True))
