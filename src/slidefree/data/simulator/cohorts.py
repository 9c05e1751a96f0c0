"""Simulated cohorts as ordinary files, with their ground truth under `truth/`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from slidefree.data.simulator import slides, volumes
from slidefree.data.simulator.anatomy import Specimen
from slidefree.data.simulator.patients import Patient
from slidefree.data.splits import SPLITS
from slidefree.imaging import Image
from slidefree.imaging.write import write_image
from slidefree.parallel import map_ahead
from slidefree.progress import progress
from slidefree.provenance import Record
from slidefree.tables import write_table

PARTS = "pairs", "slides", "volumes", "raw"
Rows = list[tuple[str, dict[str, object]]]  # Each with the path of its table.


@dataclass(frozen=True, kw_only=True)
class Preset:
    pairs: tuple[int, int, int]  # Per split, each of another patient.
    pair_side: int  # Pixels.
    patients: int  # In the labelled cohort. Every second one has a tumour.
    slides_per_patient: int
    slide_side: int
    tumour_share: tuple[float, float]  # Of the tissue in a tumour slide.
    volumes: tuple[int, int, int]
    volume_shape: tuple[int, int]  # Slices, and pixels a side.
    he_images: tuple[int, int, int]  # Unpaired H&E for the stainer, of other patients.
    test_seed: int | None = None  # Fixes the labelled cohort and the test splits, whatever the seed.


PRESETS = {
    "tiny": Preset(
        pairs=(1, 1, 1), pair_side=640, patients=2, slides_per_patient=1, slide_side=512, tumour_share=(0.2, 0.5),
        volumes=(1, 1, 1), volume_shape=(8, 96), he_images=(1, 0, 1),
    ),
    "small": Preset(
        pairs=(2, 1, 1), pair_side=1536, patients=8, slides_per_patient=1, slide_side=1280, tumour_share=(0.1, 0.4),
        volumes=(2, 1, 1), volume_shape=(24, 256), he_images=(2, 0, 1),
    ),
    # Frozen: methods are compared on it, so neither these values nor the simulator's may make it easier.
    # Its seed is the one of 400 that spreads the patients' traits most evenly over the two labels.
    "benchmark": Preset(
        pairs=(12, 2, 2), pair_side=2048, patients=48, slides_per_patient=2, slide_side=1536, tumour_share=(0.04, 0.18),
        volumes=(20, 4, 8), volume_shape=(24, 256), he_images=(8, 2, 2), test_seed=20270353,
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Cohort:
    folder: Path
    preset: Preset
    seed: int
    record: Record

    def write(self, parts: list[str]) -> None:
        jobs = [job for part in parts for job in self._jobs(part)]
        tables: dict[str, list[dict[str, object]]] = {}
        with progress("Simulating", len(jobs), "specimen") as advance:
            for rows in map_ahead(lambda job: job(), jobs):
                for table, row in rows:
                    tables.setdefault(table, []).append(row)
                advance(1)
        for table, content in tables.items():
            write_table(self.folder / table, content)

    def _jobs(self, part: str) -> Iterator[Callable[[], Rows]]:
        preset = self.preset
        if part == "raw":
            yield self._raw_frames
        if part == "slides":
            yield from (partial(self._labelled_patient, number) for number in range(preset.patients))
        split_up = {
            "pairs": [(self._pair, preset.pairs)],
            "volumes": [(self._volume, preset.volumes), (self._unpaired_he, preset.he_images)],
        }
        for job, counts in split_up.get(part, []):
            yield from (partial(job, number, str(split)) for number, split in enumerate(np.repeat(SPLITS, counts)))

    def _patient(self, prefix: str, number: int, split: str) -> tuple[Patient, np.random.Generator]:
        """Each has a stream of its own, so that no specimen depends on which others are made."""
        frozen = split == "test" and self.preset.test_seed is not None
        rng = np.random.default_rng([(frozen and self.preset.test_seed) or self.seed, frozen, ord(prefix), number])
        return Patient.draw(f"{prefix}{number + 1:03}", rng), rng

    def _save(self, name: str, image: Image) -> str:
        write_image(self.folder / f"{name}.ome.tif", image, self.record)
        return f"{name}.ome.tif"

    def _specimen(self, name: str, patient: Patient, side: int, tumour: float, rng: np.random.Generator) -> Specimen:
        specimen = Specimen(rng, patient, side=side * slides.MPP, z_range=slides.Z_RANGE, tumour=tumour, bounded=True)
        self._save(f"truth/classes/{name}", slides.class_map(specimen))
        return specimen

    def _pair(self, number: int, split: str) -> Rows:
        patient, rng = self._patient("P", number, split)
        name, (sim_seed, he_seed) = patient.name, rng.integers(2**32, size=2).tolist()
        specimen = self._specimen(name, patient, self.preset.pair_side, rng.uniform(0.1, 0.4), rng)
        he, to_sim = slides.remounted(slides.he_slide(specimen, he_seed), patient.glass, rng)
        files = {
            "he": self._save(f"pairs/{name}_he", he),
            "sim": self._save(f"pairs/{name}_sim", slides.sim_slide(specimen, sim_seed)),
        }
        (self.folder / "truth/transforms").mkdir(exist_ok=True)
        (self.folder / f"truth/transforms/{name}.json").write_text(json.dumps(to_sim.to_json()), "utf-8")
        return [("pairs.csv", {**files, "patient": name, "split": split})]

    def _labelled_patient(self, number: int) -> Rows:
        patient, rng = self._patient("C", number, "test")
        rows: Rows = []
        for letter in "abcdefgh"[: self.preset.slides_per_patient]:
            name, (sim_seed, he_seed) = f"{patient.name}{letter}", rng.integers(2**32, size=2).tolist()
            share = float(np.exp(rng.uniform(*np.log(self.preset.tumour_share)))) * (number % 2)
            specimen = self._specimen(name, patient, self.preset.slide_side, share, rng)
            self._save(f"slides/sim/{name}", slides.sim_slide(specimen, sim_seed))
            self._save(f"slides/he/{name}", slides.he_slide(specimen, he_seed))
            rows.append(
                ("labels.csv", {"slide": name, "label": "tumour" if share else "benign", "patient": patient.name})
            )
            rows.append(("truth/tumour.csv", {"slide": name, "tumour_share": round(share, 4)}))
        return rows

    def _volume(self, number: int, split: str) -> Rows:
        (patient, rng), (depth, side) = self._patient("V", number, split), self.preset.volume_shape
        images = volumes.stack_images(patient, depth=depth, side=side, tumour=0.5 * (number % 2), rng=rng)
        for kind, image in images.items():
            self._save(f"{'volumes' if kind in ('bit', 'fluorescence') else 'truth'}/{kind}/{patient.name}", image)
        return [("volumes/splits.csv", {"name": patient.name, "patient": patient.name, "split": split})]

    def _unpaired_he(self, number: int, split: str) -> Rows:
        patient, rng = self._patient("H", number, split)
        side = max(512, 4 * self.preset.volume_shape[1]) * slides.MPP
        specimen = Specimen(rng, patient, side=side, z_range=slides.Z_RANGE, tumour=0.5 * (number % 2), bounded=False)
        self._save(f"volumes/he/{patient.name}", slides.he_slide(specimen, number))
        return [("volumes/splits.csv", {"name": patient.name, "patient": patient.name, "split": split})]

    def _raw_frames(self) -> Rows:
        patient, rng = self._patient("R", 0, "test")
        truth, fields = volumes.raw_mosaic(patient, fields=3, side=max(256, self.preset.slide_side // 4), rng=rng)
        self._save("truth/in-focus", truth)
        rows: Rows = []
        for number, (frames, (x, y)) in enumerate(fields, 1):
            file = Path(self._save(f"raw/field{number}", frames)).name
            rows.append(("raw/positions.csv", {"file": file, "x_um": round(x, 2), "y_um": round(y, 2)}))
        return rows
