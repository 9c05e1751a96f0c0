"""The pixels behind a feature file, for reports: from the slide where it is found, or else from a stored preview."""

import math
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from slidefree.analysis.cohort import Paths, as_paths
from slidefree.errors import InputError
from slidefree.imaging import Image, image_id, open_image
from slidefree.imaging.readers import images_in, open_slide
from slidefree.imaging.resample import resize_array, shrunk
from slidefree.imaging.tissue import displayed
from slidefree.inference.features import FeatureFile
from slidefree.progress import note
from slidefree.reports import pictures

OVERVIEW_SIDE, TILE_SIDE = 768, 192


def slides_by_name(folders: Paths | None) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for folder in as_paths(folders or []):
        if not folder.is_dir():
            raise InputError(f"{folder}: is not a folder. Give --slides the folder that holds the slides.")
        for path in images_in(folder):
            found.setdefault(image_id(path), []).append(path)
    return found


class SlideView:
    def __init__(self, file: FeatureFile, slides: dict[str, list[Path]]) -> None:
        self.file, self._candidates = file, slides.get(file.name, [])
        self._preview = file.path.parent / "previews" / f"{file.name}.png"

    @cached_property
    def image(self) -> Image | None:
        file, source = self.file, (pictures.stored_record(self._preview) or {}).get("source")
        settings = file.record["settings"] if file.record else {}
        for path in filter(None, [source, *self._candidates]):
            with suppress(InputError):
                image = open_slide(path, **{name: settings.get(name) for name in ("axes", "z", "channels")})
                channels = len(file.results.get("channels", "RGB"))
                if (image.height, image.width, image.channels) == (*file.shape, channels):
                    return image
        note(f"{file.name}: its slide was not found, so its pictures are coarse. Give its folder with --slides.")
        return None

    @property
    def origin(self) -> np.ndarray:
        return np.array(self.file.results.get("origin") or (self.image.origin if self.image else (0, 0)))

    def _shown(self, pixels: np.ndarray) -> np.ndarray:
        window = self.file.results.get("window")
        return displayed(pixels, self.file.modality, window and np.array(window))

    @property
    def _blank(self) -> np.ndarray | float:
        """What unscanned places show."""
        return np.array(self.file.results.get("window") or (0, 255))[int(self.file.modality == "he")]

    @cached_property
    def overview(self) -> np.ndarray:
        factor = max(self.file.shape) / OVERVIEW_SIDE
        if self.image is not None:
            with suppress(InputError):
                return self._shown(shrunk(self.image, max(1, factor), fill=self._blank).plane())
        job = self.file.path.absolute().parent.parent.parent  # TRIDENT's.
        for path in (self._preview, job / "thumbnails" / f"{self.file.name}.jpg"):
            with suppress(InputError):
                return open_image(path).plane(fill=255)
        return np.full((*(math.ceil(side / factor) for side in self.file.shape), 3), 235, np.uint8)

    def region(self, x: int, y: int, width: int, height: int, side: int) -> np.ndarray:
        """A level-0 box as RGB, with its longer side `side` pixels long."""
        step, image = max(width, height) / side, self.image or open_image(self.overview, axes="YXS")
        level = image.level_for(step * image.width / self.file.shape[1])
        scale = image.levels[level].width / self.file.shape[1]
        box = round(y * scale), round(x * scale), math.ceil(height * scale), math.ceil(width * scale)
        pixels = self._shown(image.read(*box, level=level, fill=self._blank)) if self.image else image.read(*box)
        return resize_array(pixels, *(max(1, round(n / step)) for n in (height, width))).round().astype(np.uint8)

    def tile(self, row: int, side: int = TILE_SIDE) -> np.ndarray:
        x, y = self.file.coords[row].tolist()
        return self.region(x, y, self.file.extent, self.file.extent, side)

    def painted(self, colours: np.ndarray) -> np.ndarray:
        return pictures.tile_map(self.overview, self.file.coords, colours, self.file.extent, self.file.shape)
