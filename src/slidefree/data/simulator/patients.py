"""What differs between patients and has nothing to do with their diagnosis."""

from dataclasses import dataclass

import numpy as np

# Optical densities in red, green and blue, of Ruifrok and Johnston (2001).
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])


@dataclass(frozen=True)
class Patient:
    name: str
    nucleus_scale: float  # Overlaps the enlargement of tumour nuclei, so size alone does not tell.
    gland_scale: float
    stroma_cells: float  # Relative density.
    inflammation: float  # Share of the tissue.
    atrophy: float  # Share of the benign glands that are small and crowded, and so mimic tumour.
    stains: np.ndarray  # (2, 3) optical density per unit of chromatin and of protein.
    glass: np.ndarray  # (3,) from 0 to 255.
    dye_uptake: np.ndarray  # (2,) of the nuclear and of the cytoplasm dye.
    bleed: float  # Of the cytoplasm dye into the nuclear channel.
    photons: float  # Per pixel and frame, for unit dye.
    gain: float  # Counts per photon.
    haze: float  # Out-of-focus light, relative to the in-focus.
    blur: float  # Sigma of the optics in µm.
    nuclear_index: float  # Refractive index of nuclei above their surroundings.

    @classmethod
    def draw(cls, name: str, rng: np.random.Generator) -> "Patient":
        def between(low: float, high: float) -> float:
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        stains = np.array([HAEMATOXYLIN * between(1.3, 2.1), (EOSIN + np.array([0.04, 0, 0.3])) * between(0.6, 1.1)])
        return cls(
            name,
            nucleus_scale=between(0.88, 1.15),
            gland_scale=between(0.8, 1.2),
            stroma_cells=between(0.6, 1.7),
            inflammation=between(0.03, 0.2),
            atrophy=between(0.15, 0.55),
            stains=stains * rng.lognormal(0, 0.08, (2, 3)),
            glass=rng.uniform(232, 250) + rng.uniform(-3, 3, 3),
            dye_uptake=np.array([between(0.6, 1.6), between(0.6, 1.6)]),
            bleed=between(0.05, 0.35),
            photons=between(120, 900),
            gain=between(2, 10),
            haze=between(0.8, 2.5),
            blur=between(0.3, 0.7),
            nuclear_index=between(0.016, 0.03),
        )
