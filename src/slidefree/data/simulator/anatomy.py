"""Where everything is in a specimen: its regions, glands and nuclei."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.spatial import KDTree

from slidefree.data.simulator.noise import Noise
from slidefree.data.simulator.patients import Patient

OUTLINE_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)


class TissueClass(IntEnum):
    BACKGROUND = 0
    STROMA = 1
    BENIGN = 2
    TUMOUR = 3
    INFLAMMATION = 4


GLAND = np.dtype(
    [(name, float) for name in ("x", "y", "radius", "wall", "tumour")] + [("tilt", float, 2), ("lobes", complex, 5)]
)
# An ellipsoid with semi-axes a and b in the plane, turned by `angle`, and c along z.
NUCLEUS = np.dtype(
    [(name, float) for name in ("x", "y", "z", "a", "b", "c", "angle", "chromatin", "clumping", "nucleolus")]
)


def gland_outline(
    glands: np.ndarray, angles: np.ndarray, z: float | np.ndarray, inset: float | np.ndarray
) -> np.ndarray:
    """Points, as x + iy, that lie `inset` inside the glands' outlines. All arguments broadcast."""
    waves = glands["lobes"] * np.exp(1j * np.arange(2, 7) * (angles + np.asarray(z) / 80)[..., None])
    radius = np.maximum(glands["radius"] * (1 + waves.real.sum(-1)) - inset, 0)
    drift = (glands["tilt"][..., 0] + 1j * glands["tilt"][..., 1]) * z
    return glands["x"] + 1j * glands["y"] + drift + radius * np.exp(1j * angles)


def _without_overlaps(centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Which spheres to keep so that none overlap. Earlier ones win."""
    first, second = KDTree(centres).query_pairs(2 * radii.max(initial=0), output_type="ndarray").T
    clash = np.linalg.norm(centres[first] - centres[second], axis=1) < radii[first] + radii[second]
    first, second, keep = first[clash], second[clash], np.ones(len(centres), bool)
    while len(first):  # A sphere that nothing earlier contests is final, and removes those it contests.
        keep[second[~np.isin(first, second)]] = False
        live = keep[first] & keep[second]
        first, second = first[live], second[live]
    return keep


@dataclass(frozen=True)
class Regions:
    """The tissue classes of a square specimen, as a function of place."""

    side: float
    bounded: bool  # A piece of tissue on glass, and not a field inside a larger one.
    fields: dict[str, Noise]
    focus: complex  # Where the tumour grew from.
    levels: dict[str, float]  # Thresholds that give each class its share.

    @classmethod
    def draw(cls, rng: np.random.Generator, patient: Patient, side: float, tumour: float, bounded: bool) -> "Regions":
        sizes = {"edge": side / 3, "glands": 330, "tumour": 200, "inflammation": 260, "atrophy": 220}
        focus = side * ((0.5 + 0.5j) + 0.3 * np.sqrt(rng.random()) * np.exp(2j * np.pi * rng.random()))
        regions = cls(side, bounded, {name: Noise.draw(rng, size) for name, size in sizes.items()}, focus, {})
        x, y = rng.uniform(0, side, (2, 20_000))
        x, y = x[regions.inside(x, y)], y[regions.inside(x, y)]
        shares = {
            "glands": rng.uniform(0.45, 0.7),
            "tumour": tumour,
            "inflammation": patient.inflammation,
            "atrophy": patient.atrophy,
        }
        for name, share in shares.items():
            regions.levels[name] = float(np.quantile(regions.score(name, x, y), 1 - share)) if share else np.inf
        return regions

    def inside(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if not self.bounded:
            return np.ones(x.shape, bool)
        edge = 0.45 + 0.04 * np.tanh(self.fields["edge"](x, y))
        return np.hypot(x / self.side - 0.5, y / self.side - 0.5) < edge

    def score(self, name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        value = self.fields[name](x, y)
        return 25 * value - np.hypot(x - self.focus.real, y - self.focus.imag) if name == "tumour" else value

    def holds(self, name: str, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self.score(name, x, y) > self.levels[name]

    def classes(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        cases = {
            TissueClass.BACKGROUND: ~self.inside(x, y),
            TissueClass.TUMOUR: self.holds("tumour", x, y),
            TissueClass.INFLAMMATION: self.holds("inflammation", x, y),
            TissueClass.BENIGN: self.holds("glands", x, y),
        }
        return np.select(list(cases.values()), list(cases), TissueClass.STROMA).astype(np.uint8)


class Specimen:
    """A square slab of tissue, `side` across, with nuclei between the depths of `z_range`."""

    def __init__(
        self,
        rng: np.random.Generator,
        patient: Patient,
        *,
        side: float,
        z_range: tuple[float, float],
        tumour: float,
        bounded: bool,
    ) -> None:
        self.patient, self.side, self.z_range = patient, side, z_range
        self.regions = Regions.draw(rng, patient, side, tumour, bounded)
        sizes = {
            "flow_x": 150,
            "flow_y": 150,
            "wave": 22,
            "fibres": 2.2,
            "bundles": 9,
            "cytoplasm": 3.5,
            "chromatin": 1.3,
        }
        self.fields = {name: Noise.draw(rng, size, max(size, 1.8)) for name, size in sizes.items()}
        self.fields |= {name: Noise.draw(rng, 6) for name in ("dent_x", "dent_y")}
        self.fields["surface"] = Noise.draw(rng, 180)
        self.grain = np.exp(2j * np.pi * rng.random())  # The stroma's main direction.
        self.glands = self._draw_glands(rng)
        nuclei = np.concatenate([self._epithelial_nuclei(rng), self._stromal_nuclei(rng)])
        centres = np.column_stack([nuclei["x"], nuclei["y"], nuclei["z"]])
        self.nuclei = nuclei[_without_overlaps(centres, 0.95 * np.cbrt(nuclei["a"] * nuclei["b"] * nuclei["c"]))]

    def flow(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Bent coordinates, as along + i across, in which the stroma's fibres run straight."""
        bend = 38 * (self.fields["flow_x"](x, y) + 1j * self.fields["flow_y"](x, y))
        return (x + 1j * y + bend) * np.complex64(self.grain)

    def _places(self, rng: np.random.Generator, per_um2: float) -> np.ndarray:
        return rng.uniform(-40, self.side + 40, (2, round(per_um2 * (self.side + 80) ** 2)))

    def _draw_glands(self, rng: np.random.Generator) -> np.ndarray:
        """Large glands are placed first, and small ones crowd the regions of tumour and atrophy."""
        groups = []
        for small, per_um2 in ((False, 1 / 250), (True, 1 / 50)):
            x, y = self._places(rng, per_um2)
            classes = self.regions.classes(x, y)
            tumour, benign = classes == TissueClass.TUMOUR, classes == TissueClass.BENIGN
            atrophic = benign & self.regions.holds("atrophy", x, y)
            chosen = tumour | atrophic if small else benign & ~atrophic
            glands = np.zeros(chosen.sum(), GLAND)
            glands["x"], glands["y"], glands["tumour"] = x[chosen], y[chosen], tumour[chosen]
            glands["radius"] = self.patient.gland_scale * rng.uniform(*((14, 25) if small else (28, 52)), len(glands))
            glands["wall"] = rng.uniform(0.85, 1.15, len(glands)) * (np.where(tumour[chosen], 13, 10) if small else 17)
            lobes = rng.normal(size=(len(glands), 5, 2)) @ (1, 1j)
            glands["lobes"] = lobes * ((0.08, 0.03, 0.02, 0.01, 0.01) if small else (0.08, 0.05, 0.04, 0.03, 0.025))
            glands["tilt"] = rng.normal(0, 0.15, (len(glands), 2))
            groups.append(
                glands[_without_overlaps(np.column_stack([glands["x"], glands["y"]]), 1.06 * glands["radius"])]
            )
        glands = np.concatenate(groups)
        return glands[_without_overlaps(np.column_stack([glands["x"], glands["y"]]), 1.06 * glands["radius"])]

    def _nuclei(self, rng: np.random.Generator, count: int, axes: np.ndarray, spread: float | np.ndarray) -> np.ndarray:
        nuclei = np.zeros(count, NUCLEUS)
        nuclei["z"] = rng.uniform(*self.z_range, count)
        size = self.patient.nucleus_scale * np.exp(spread * rng.normal(size=count).clip(-2, 2))
        nuclei["a"], nuclei["b"], nuclei["c"] = (axes * rng.uniform(0.92, 1.08, (count, 3))).T * size
        nuclei["chromatin"], nuclei["clumping"] = rng.uniform(0.65, 0.95, count), rng.uniform(0.15, 0.25, count)
        return nuclei

    def _epithelial_nuclei(self, rng: np.random.Generator) -> np.ndarray:
        """A ring near each gland's base. Tumour nuclei are larger, more varied and paler, and show a nucleolus."""
        wall_area = 2 * np.pi * self.glands["radius"] * np.ptp(self.z_range)
        owners = np.repeat(self.glands, (wall_area / 14).astype(int))
        count, tumour = len(owners), owners["tumour"] > 0
        axes = np.where(tumour[:, None], (4.3, 3.6, 3.7), (3.8, 2.8, 3.0))
        nuclei = self._nuclei(rng, count, axes, np.where(tumour, 0.13, 0.07))
        angles = rng.uniform(0, 2 * np.pi, count)
        inset = nuclei["a"] + 0.8 + np.where(tumour, 2.0, 0.9) * np.abs(rng.normal(size=count))
        place = gland_outline(owners, angles, nuclei["z"], inset)
        nuclei["x"], nuclei["y"] = place.real, place.imag
        nuclei["angle"] = angles + np.where(tumour, 0.8, 0.2) * rng.normal(size=count)
        nuclei["chromatin"] *= np.where(tumour, 0.85, 1)
        nuclei["clumping"] *= np.where(tumour, 1.4, 1)
        nuclei["nucleolus"] = np.where(rng.random(count) < np.where(tumour, 0.7, 0.1), rng.uniform(0.8, 1.3, count), 0)
        return nuclei[self.regions.inside(nuclei["x"], nuclei["y"])]

    def _stromal_nuclei(self, rng: np.random.Generator) -> np.ndarray:
        """Spindle cells along the fibres, and small dark lymphocytes, which gather where there is inflammation."""
        per_um3 = 1.6e-3
        x, y = self._places(rng, per_um3 * np.ptp(self.z_range))
        classes, chance = self.regions.classes(x, y), rng.random(len(x))
        spindle = chance < 0.12 * self.patient.stroma_cells
        keep = (classes != TissueClass.BACKGROUND) & (
            spindle | (classes == TissueClass.INFLAMMATION) | (chance > 0.985)
        )
        if len(self.glands):
            tree = KDTree(np.column_stack([self.glands["x"], self.glands["y"]]))
            distances, nearest = tree.query(np.column_stack([x, y])[keep], [*range(1, min(3, len(self.glands)) + 1)])
            keep[keep] = (distances > 1.12 * self.glands["radius"][nearest] + 2).all(1)
        x, y, spindle = x[keep], y[keep], spindle[keep]
        nuclei = self._nuclei(rng, len(x), np.where(spindle[:, None], (6.0, 1.8, 2.2), (2.7, 2.5, 2.6)), 0.08)
        nuclei["x"], nuclei["y"] = x, y
        across_x, across_y = (
            (self.flow(x + dx, y + dy) - self.flow(x - dx, y - dy)).imag for dx, dy in ((8, 0), (0, 8))
        )
        nuclei["angle"] = np.arctan2(across_x, -across_y) + 0.15 * rng.normal(size=len(x))
        nuclei["chromatin"] *= np.where(spindle, 1, 1.3)
        return nuclei
