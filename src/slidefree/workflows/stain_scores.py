"""Scoring a stainer on held-out volumes of a dataset, during training and after it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from slidefree.data.stain_tiles import Stack
from slidefree.imaging import Image, open_image
from slidefree.imaging.image import Level
from slidefree.imaging.nuclei.labels import looks_like_labels, read_labels
from slidefree.imaging.resample import resize_labels
from slidefree.imaging.write import Grid, collect_bands
from slidefree.inference.image_features import Extractor, distance_names
from slidefree.inference.nuclei import Segmenter, spacing_of
from slidefree.inference.stainer import Stainer
from slidefree.metrics.nuclei import nuclei_scores
from slidefree.metrics.realism import frechet_distance, kernel_distance
from slidefree.training.stainer.domains import Domain

PICTURED = 8


def _corner(image: Image, sides: tuple[float, ...]) -> Image:
    """Its first slices, rows and columns, as shares."""
    depth, height, width = (
        max(1, round(n * share)) for n, share in zip((image.depth, image.height, image.width), sides, strict=True)
    )
    return replace(image, depth=depth, levels=(Level(height, width, image.levels[0].read),))


@dataclass(frozen=True)
class Judge:
    phase: Domain
    he: Domain
    size: int
    tiles: int
    features: tuple[Extractor, str] | None
    segmenter: Segmenter
    max_side: int = 1 << 30  # Of each volume that is segmented.
    max_volumes: int = 1 << 30

    @cached_property
    def inputs(self) -> np.ndarray:
        return self.phase.sample(self.size, self.tiles)

    @cached_property
    def real(self) -> np.ndarray:
        return np.rint(255 * self.he.sample(self.size, self.tiles)).clip(0, 255).astype(np.uint8)

    def _embedded(self, tiles: np.ndarray) -> np.ndarray:
        assert self.features
        return np.concatenate([self.features[0](tiles[start : start + 8]) for start in range(0, len(tiles), 8)])

    @cached_property
    def _real_features(self) -> np.ndarray:
        return self._embedded(self.real)

    @cached_property
    def _truths(self) -> list[tuple[Image, np.ndarray]]:
        """Each view that has fluorescence, and the nuclei in that. Labels may stand in for it."""

        def truths(pairs: Iterator[tuple[Stack, Image]]) -> Iterator[tuple[Image, np.ndarray]]:
            for stack, view in pairs:
                if stack.fluorescence is not None and (view.depth == 1 or view.z_step):
                    sides = 1, min(1, self.max_side / view.height), min(1, self.max_side / view.width)
                    glow, view = _corner(stack.fluorescence, sides), _corner(view, sides)
                    glow = glow if glow.rgb else glow.select_channels(0)
                    labels = read_labels(glow) if looks_like_labels(glow) else self.segmenter(glow, "fluorescence")
                    yield view, resize_labels(labels, (view.depth, view.height, view.width))

        return list(islice(truths(zip(self.phase.stacks, self.phase.views, strict=True)), self.max_volumes))

    def __call__(self, stainer: Stainer) -> tuple[dict[str, float], np.ndarray]:
        """The scores, and the stain of `inputs`."""
        stained, scores = _stained(stainer, open_image(self.inputs, axes="ZYXC")), {}
        if self.features:
            names = distance_names(self.features[1])
            sides = self._embedded(stained), self._real_features
            scores = dict(zip(names, (frechet_distance(*sides), kernel_distance(*sides)[0]), strict=True))
        volumes: list[dict[str, Any]] = []
        for view, truth in self._truths:
            image = open_image(_stained(stainer, view), axes="ZYXS", mpp=view.mpp, z_step=view.z_step)
            found, flat = self.segmenter(image, "he"), int(view.depth == 1)
            volumes.append(
                nuclei_scores(found[0] if flat else found, truth[0] if flat else truth, spacing_of(image)[flat:])
            )
        for key in ("dice", "hd95_um", "f1", "mean_volume_um3", "true_mean_volume_um3"):
            if values := [each[key] for each in volumes if not np.isnan(each.get(key, np.nan))]:
                scores[key] = float(np.mean(values))
        return scores, stained


def _stained(stainer: Stainer, view: Image) -> np.ndarray:
    grid = replace(Grid.of(view, as_rgb=True), is_stack=True)
    return collect_bands(grid, stainer.bands(view, view.height, view.width, description=None))
