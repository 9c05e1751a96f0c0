"""Inputs whose stain is known: from phantoms, from registered fluorescence, or from a teacher.

Each is a `Domain` whose views hold the input's channels and then five more: the stain's red, green and blue, how
far to trust that colour, and how far to trust its haematoxylin.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from slidefree.data.phantoms import grow_phantom, image_phantom, nuclei_in, optical_density, refraction, stain_colours
from slidefree.imaging import Image, open_image
from slidefree.imaging.image import Level
from slidefree.imaging.phase import PhaseOptics, fit_optics, flips_through_focus
from slidefree.inference.stain_context import with_context
from slidefree.inference.stain_input import stainer_view
from slidefree.inference.stainer import Stainer
from slidefree.models import BitStainerImageProcessor
from slidefree.parallel import map_ahead
from slidefree.progress import counted, progress
from slidefree.sampling import spread
from slidefree.training.stainer.domains import Domain, stored_volumes

PHANTOM_SIDE, FITTED, LEAST_Z_STEP = 192, 8, 1.0  # Finer slices than the nearest neighbours' would go unseen.
TARGET_CHANNELS = 5
TargetReader = Callable[[int, slice, slice], np.ndarray]


def paired(view: Image, target: TargetReader) -> Image:
    def read(z: int, rows: slice, columns: slice) -> np.ndarray:
        return np.concatenate([view.levels[0].read(z, rows, columns), target(z, rows, columns)], -1, dtype=np.float32)

    names = tuple(map(str, range(view.channels + TARGET_CHANNELS)))
    levels = (Level(view.height, view.width, read),)
    return replace(view, levels=levels, channel_names=names, dtype=np.dtype(np.float32))


def _trusted(stain: np.ndarray) -> TargetReader:
    return lambda z, rows, columns: np.dstack([part := stain[z, rows, columns], np.ones_like(part[..., :2])])


def he_colours(he: Domain, mpp: float, diameter: float) -> np.ndarray:
    crops = he.sample(min(128, *(min(view.height, view.width) for view in he.views)), 32)
    return stain_colours(optical_density(crops), np.stack([nuclei_in(crop, mpp, diameter) > 0 for crop in crops]))


class Phantoms:
    """For stacks whose contrast flips through focus. Such a slice does not show what is in its own plane."""

    def __init__(self, views: Sequence[Image], he: Domain, mpp: float, diameter: float, seed: int) -> None:
        self.he, self.mpp, self.diameter, self.seed = he, mpp, diameter, seed
        self.colours = he_colours(he, mpp, diameter)
        deepest = max(views, key=lambda view: view.depth)
        self.stride = max(1, round(LEAST_Z_STEP / deepest.require_z_step()))
        self.z_step = deepest.require_z_step() * self.stride
        alike = [view for view in views if view.z_step == deepest.z_step and 2 * view.depth > deepest.depth]
        self.stacks = [self._middle(alike[i]) for i in spread(len(alike), FITTED)]
        self.side = min(PHANTOM_SIDE, *(min(view.height, view.width) for view in he.views))

    def _middle(self, view: Image) -> np.ndarray:
        height, width, zs = min(view.height, 256), min(view.width, 256), range(0, view.depth, self.stride)
        corner = (view.height - height) // 2, (view.width - width) // 2
        kept = zs[max(0, len(zs) // 2 - 16) :][:32]
        return np.stack([view.read(*corner, height, width, z=z)[..., 0] for z in kept], dtype=np.float32)

    def _grown(self, number: int) -> tuple[np.ndarray, np.random.Generator]:
        rng = np.random.default_rng([self.seed, number])
        return grow_phantom(
            self.he.crop(self.side, rng.random(3)), self.mpp, self.z_step, self.diameter, self.colours, rng
        ), rng

    def optics(self) -> PhaseOptics | None:
        """None if the stacks do not flip, or not as the model has it."""
        if not flips_through_focus(self.stacks, self.mpp, self.z_step):
            return None
        objects = list(map_ahead(lambda number: refraction(*self._grown(number)), range(FITTED)))
        return fit_optics(self.stacks, objects, self.mpp, self.z_step)

    def pairs(self, count: int, optics: PhaseOptics, processor: BitStainerImageProcessor, key: object) -> Domain:
        def imaged(number: int) -> np.ndarray:
            phantom, rng = self._grown(number)
            raw, stain = image_phantom(phantom, optics, self.mpp, self.z_step, rng)
            view = stainer_view(open_image(raw, axes="ZYX", mpp=self.mpp), processor, self.mpp)[0]
            return np.concatenate([view.volume(), stain], -1)[:: processor.focus_sign]

        def volumes() -> Iterator[tuple[tuple[int, ...], list[np.ndarray]]]:
            with progress("Phantoms", count, "volume") as advance:
                for volume in counted(map_ahead(imaged, range(count), workers=2), advance):
                    yield volume.shape, [volume]

        views = []
        for volume in stored_volumes("phantoms", (key, count, self.diameter, self.seed), volumes()):
            view = open_image(volume[..., 0], axes="ZYX", mpp=self.mpp, z_step=self.z_step)
            views.append(paired(with_context(view, processor), _trusted(volume[..., 1:])))
        return Domain.of(views)


def teacher_pairs(teacher: Stainer, phase: Domain, side: int, count: int, key: object) -> tuple[Domain, Domain]:
    """`count` crops with the teacher's stain, and that stain alone."""
    draws = np.random.default_rng(0).random((count, 3))

    def read(number: int, rows: slice, columns: slice) -> np.ndarray:
        view, z, top, left = phase.place(side, draws[number])
        height, width = rows.stop - rows.start, columns.stop - columns.start
        return view.read(top + rows.start, left + columns.start, height, width, z=z)

    def stained() -> Iterator[np.ndarray]:
        rows = chain.from_iterable(teacher.bands(crops, side, side, description="Teacher"))
        yield from (np.stack(list(islice(rows, side)))[None] / np.float32(255) for _ in range(count))

    crops = replace(phase.views[0], levels=(Level(side, side, read),), depth=count)
    (stain,) = stored_volumes("taught", (key, teacher.sha256, side, count), [((count, side, side, 3), stained())])
    return Domain.of([paired(crops, _trusted(stain))]), Domain.of([open_image(stain, axes="ZYXS", mpp=crops.mpp)])
