"""A `dataset histobit3d` folder, read for training and evaluation: its phase tiles joined into volumes again."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidefree.data.tiles import TileDataset, dataset_record
from slidefree.errors import InputError
from slidefree.imaging import Image
from slidefree.imaging.image import RGB_NAMES, Level

Box = tuple[int, int, int, int, int]  # z, y, x, height, width


@dataclass(frozen=True, eq=False)
class Stack:
    """A phase volume, or one tile whose place is unknown or does not matter."""

    image: Image
    boxes: list[Box]  # Of the stored tiles.
    fluorescence: Image | None = None


class StainTiles:
    def __init__(self, folder: Path, split: str, subset: str | None = None) -> None:
        record = dataset_record(folder)
        if record["command"] != "dataset histobit3d":
            raise InputError(f"{folder}: holds no phase volumes. Make them with `slidefree dataset histobit3d`.")
        self.folder, self.record, subsets = folder, record, record["results"]["configs"]
        if (subset is None and len(subsets) > 1) or subset not in (None, *subsets):
            raise InputError(f"{folder}: holds the subsets {', '.join(subsets)}. Choose one with --subset.")
        self.phase: list[Stack] = []
        self.he: list[Stack] = []
        self.preprocessed = False  # Whether the phase tiles are already scaled, as the authors' are.
        if split not in subsets[subset or next(iter(subsets))]:
            return
        self.rows = TileDataset(folder, split, subset)
        names = "domain", "source", "z", "y", "x", "mpp", "z_step", "preprocessed", "image_shape", "fluorescence_shape"
        self._cells = {name: self.rows.column(name) for name in names}
        groups: dict[tuple[str, object], list[int]] = defaultdict(list)
        for i, (domain, source, x) in enumerate(zip(*map(self.rows.column, ("domain", "source", "x")), strict=True)):
            groups[domain, source if domain == "bit" and x is not None else i].append(i)
        for (domain, _), members in groups.items():
            (self.phase if domain == "bit" else self.he).append(self._stack(members))
        self.preprocessed = any(self._cells["preprocessed"])

    def _stack(self, members: list[int]) -> Stack:
        cells, first = self._cells, members[0]
        corners = np.array([[cells[axis][i] or 0 for axis in "zyx"] for i in members])
        sizes = np.array([cells["image_shape"][i][:2] for i in members])
        corners -= corners.min(0)
        depth, (height, width) = corners[:, 0].max() + 1, (corners[:, 1:] + sizes).max(0).tolist()
        boxes = [(z, y, x, h, w) for z, y, x, h, w in np.hstack([corners, sizes]).tolist()]
        by_slice: dict[int, list[tuple[int, Box]]] = defaultdict(list)
        for member, box in zip(members, boxes, strict=True):
            by_slice[box[0]].append((member, box))

        def joined(column: str) -> Image:
            sample = self.rows[first][column]
            channels = 1 if column == "image" and cells["preprocessed"][first] else sample.shape[2]

            def read(z: int, rows: slice, columns: slice) -> np.ndarray:
                pixels = np.zeros((rows.stop - rows.start, columns.stop - columns.start, channels), sample.dtype)
                for member, (_, y, x, h, w) in by_slice.get(z, ()):
                    top, left = max(y, rows.start), max(x, columns.start)
                    if top < (bottom := min(y + h, rows.stop)) and left < (right := min(x + w, columns.stop)):
                        part = self.rows[member][column][top - y : bottom - y, left - x : right - x, :channels]
                        pixels[top - rows.start : bottom - rows.start, left - columns.start : right - columns.start] = (
                            part
                        )
                return pixels

            rgb = channels == 3 and (sample.dtype == np.uint8 or cells["domain"][first] == "he")
            return Image(
                source=cells["source"][first] or f"{self.folder}, row {first}",
                levels=(Level(height, width, read),),
                dtype=sample.dtype,
                channel_names=RGB_NAMES if rgb else tuple(map(str, range(channels))),
                rgb=rgb,
                depth=int(depth),
                is_stack=bool(depth > 1),
                mpp=cells["mpp"][first],
                z_step=cells["z_step"][first],
            )

        glowing = all(cells["fluorescence_shape"][i] for i in members)
        return Stack(joined("image"), boxes, joined("fluorescence") if glowing else None)
