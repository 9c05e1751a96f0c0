"""`slidefree train nuclei`."""

import os
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from slidefree.data.splits import Member, assign_splits
from slidefree.errors import InputError, TrainingError, check_positive, check_seed
from slidefree.hub.cards import CARD, ModelFacts, inherited, model_card, write_card
from slidefree.imaging import Image, open_image
from slidefree.imaging.image import Channels
from slidefree.imaging.nuclei.basins import without_specks
from slidefree.imaging.nuclei.labels import read_labels
from slidefree.imaging.nuclei.signal import modality_of, nuclear_signal
from slidefree.imaging.resample import resize_array, resize_labels
from slidefree.inference.cellpose import REPOSITORY, WEIGHTS, network_shape, normalised
from slidefree.inference.nuclei import Segmenter, spacing_of
from slidefree.metrics.nuclei import nuclei_scores
from slidefree.outputs import check_command, staged_folder, write_json
from slidefree.progress import note
from slidefree.provenance import make_record
from slidefree.tables import read_table


def train_nuclei(
    *,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    init: str | os.PathLike[str] | None = None,
    diameter: float = 8.0,
    epochs: int = 100,
    lr: float = 1e-5,
    seed: int = 0,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
) -> dict[str, Any]:
    """Fine-tune Cellpose on labelled nuclei, with its own trainer and its authors' settings. `--weights` takes `out`.

    Args:
        data: A table with the columns `image` and `labels`, and perhaps `patient`, `split`, `mpp` and `z_step`.
            Slices with no label at all count as not labelled, and are not trained on.
        init: The weights to start from. By default Cellpose-SAM's.

    Returns:
        The `dice` and `f1` of each held-out image, `before` and `after`.
    """
    check_positive(epochs=epochs, lr=lr)
    check_seed(seed)
    check_command(Path(out), "train nuclei", [WEIGHTS, "metrics.json", CARD])
    rows, segmenter = read_table(Path(data), ("image", "labels")), Segmenter("cellpose", init, diameter)
    splits = assign_splits(
        [Member(row["patient"] or row["image"], row["split"], f"{data}, line {row.line}") for row in rows]
    )
    planes, masks, files = [], [], [Path(data), *segmenter.files]
    held: list[tuple[Image, np.ndarray]] = []
    for row, split in zip(rows, splits, strict=True):
        if None in (paths := [row.file(column) for column in ("image", "labels")]):
            raise row.error("needs both an image and its labels. Fill it in.")
        image = open_image(str(paths[0]), mpp=row.optional_number("mpp"), z_step=row.optional_number("z_step"))
        image = open_image(image, mpp=mpp, z_step=z_step, override=False).select_channels(channels)
        labels, steps = read_labels(open_image(str(paths[1]))), spacing_of(image)[1:]
        if labels.shape != (image.depth, image.height, image.width):
            raise row.error(f"its image is {image.shape} and its labels are {labels.shape}. Give them on one grid.")
        files += filter(None, paths)
        if split != "train":
            held.append((image, labels))
            continue
        for plane, own in zip(normalised(nuclear_signal(image, modality_of(image, None))), labels, strict=True):
            if own.any():
                shape = network_shape(own.shape, steps, diameter)
                planes.append(resize_array(plane[..., None], *shape))
                masks.append(without_specks(resize_labels(own, shape), 1))
    if not planes:
        raise InputError(f"{data}: no training image has a labelled nucleus. Check the labels and the split column.")

    def scores() -> list[dict[str, float]]:
        found = [(segmenter(image, modality_of(image, None)), truth, spacing_of(image)) for image, truth in held]
        return [{key: each[key] for key in ("dice", "f1")} for each in (nuclei_scores(*pair) for pair in found)]

    network, results = segmenter.network.model.net, {"before": scores()}
    from cellpose.train import train_seg

    note(f"Training Cellpose on {len(planes)} planes, for {epochs} epochs.")
    record = make_record("train nuclei", inputs=files, diameter=diameter, epochs=epochs, lr=lr, seed=seed)
    with staged_folder(Path(out), record) as staged:
        torch.manual_seed(seed)
        options = {"n_epochs": epochs, "learning_rate": lr, "min_train_masks": 1, "normalize": False, "channel_axis": 2}
        file, losses, _ = train_seg(network, planes, masks, save_path=staged, model_name=WEIGHTS, **options)
        if not np.isfinite(losses).all():
            raise TrainingError(f"{out}: the loss is not finite, so nothing was saved. Train with a lower --lr.")
        Path(file).replace(staged / WEIGHTS)
        Path(file).parent.rmdir()
        write_json(staged / "metrics.json", results := results | {"after": scores()})
        facts = ModelFacts(
            kind="segmenter",
            data={"Training planes": len(planes), "Held-out images": len(held)},
            recipe=record["settings"],
            scores={key: fmean(each[key] for each in results["after"]) for key in ("dice", "f1") if held},
            scored_on="held-out",
            origin={"license": "unknown"}
            if init and Path(init).is_file()
            else inherited(os.fspath(init or REPOSITORY)),
        )
        write_card(staged, model_card(facts), Path(out))
    return results
