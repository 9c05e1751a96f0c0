"""`slidefree nuclei` and `evaluate nuclei`."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from skimage.segmentation import relabel_sequential

from slidefree.errors import InputError, check_choice, check_positive, check_share
from slidefree.imaging import Image, ImageSource, image_id, open_image
from slidefree.imaging.image import Channels
from slidefree.imaging.nuclei.labels import describe_nuclei, looks_like_labels, read_labels
from slidefree.imaging.nuclei.merge import merge_views
from slidefree.imaging.nuclei.signal import modality_of
from slidefree.imaging.readers import stated_axes
from slidefree.imaging.resample import resize_labels
from slidefree.imaging.write import Grid, needs_writing, write_bands
from slidefree.inference.nuclei import Segmenter, spacing_of
from slidefree.intensity import MODALITIES
from slidefree.metrics.nuclei import match_nuclei, nuclei_scores
from slidefree.outputs import check_replaceable, staged_file
from slidefree.progress import note
from slidefree.provenance import make_record
from slidefree.reports.viewer import Outlines, check_page, write_viewer
from slidefree.tables import write_table

TABLE_START = "nucleus", "x_um", "y_um"
SAME_FIELD = 0.02  # How far the sides of two images of one field may differ.


def nuclei(
    volume: ImageSource,
    *,
    out: str | os.PathLike[str] | None = None,
    segmenter: str = "cellpose",
    from_masks: bool = False,
    weights: str | os.PathLike[str] | None = None,
    diameter: float = 8.0,
    views: str = "xy",
    modality: str | None = None,
    mpp: float | None = None,
    z_step: float | None = None,
    channels: Channels | None = None,
    axes: str | None = None,
) -> Any:
    """Find the nuclei of an H&E or fluorescence image or volume.

    Args:
        out: `X.ome.tif` or `X.ome.zarr`. A table of the nuclei goes to `X.csv`.
        segmenter: "cellpose", or "classical", which is fast and needs no weights.
        from_masks: The volume already holds 2D masks of each slice, which are only merged.
        weights: A Cellpose file, a folder from `train_nuclei` or a Hub name. By default Cellpose-SAM's.
        diameter: Of a usual nucleus, in µm.
        views: "all" has Cellpose segment the xz and yz planes too.
        modality: "he" or "fluorescence". By default a bright background means H&E.

    Returns:
        (Z, Y, X) labels from 1, or (Y, X) for a 2D input. With `out`, its path.
    """
    image = open_image(volume, mpp=mpp, z_step=z_step, axes=axes).select_channels(channels)
    finder, spacing = Segmenter(segmenter, weights, diameter, views), spacing_of(image)
    settings: dict[str, Any] = (
        {} if from_masks else {"segmenter": segmenter, "diameter": diameter, "views": views, "modality": modality}
    )
    files = [*image.files, *([] if from_masks else finder.files)]
    request = make_record("nuclei", inputs=files, spacing=spacing, channels=channels, axes=axes, **settings)
    if out is not None:
        table = Path(out).with_name(f"{image_id(out)}.csv")
        check_replaceable(table, ours=table.is_file() and table.read_bytes().startswith(",".join(TABLE_START).encode()))
        if not needs_writing(Path(out), request, image.files) and table.exists():
            note(f"{out}: already done.")
            return Path(out)
    if not from_masks:
        labels = finder(image, modality_of(image, modality))
    elif not looks_like_labels(image):
        raise InputError(f"{image.source}: holds a picture, not masks of whole numbers. Drop --from-masks.")
    elif image.depth > 1:
        labels = merge_views({0: read_labels(image, by_slice=True)}, spacing)
    else:
        labels = relabel_sequential(read_labels(image))[0]
    note(f"{Path(image.source).name}: {labels.max()} nuclei.")
    if out is None:
        return labels if image.is_stack else labels[0]
    rows = describe_nuclei(labels, spacing)
    dtype = np.dtype(np.uint16 if len(rows) < 2**16 else np.uint32)
    with staged_file(table) as staged:
        write_table(staged, rows, None if rows else TABLE_START)
        grid = replace(Grid.of(image), dtype=dtype, channel_names=("nuclei",), rgb=False, labels=True)
        write_bands(Path(out), grid, (plane[..., None].astype(dtype) for plane in labels), request)
    return Path(out)


def same_field(a: Image, b: Image) -> tuple[Image, Image]:
    """Two images of one field. On the same grid, one that lacks a spacing takes the other's."""
    if (a.depth, a.height, a.width) == (b.depth, b.height, b.width):
        a, b = (open_image(x, mpp=y.mpp, z_step=y.z_step, override=False) for x, y in ((a, b), (b, a)))
    sizes = [np.multiply((x.depth, x.height, x.width), spacing_of(x)) for x in (a, b)]
    if (a.depth > 1) != (b.depth > 1) or not np.allclose(sizes[0], sizes[1], rtol=SAME_FIELD):
        first, second = (" × ".join(f"{side:g}" for side in size) for size in sizes)
        raise InputError(
            f"{a.source} spans {first} µm in z, y and x, and {b.source} spans {second}. "
            "Give registered images of one field, and check their pixel sizes."
        )
    return a, b


def evaluate_nuclei(
    predicted: ImageSource,
    truth: ImageSource,
    *,
    mpp: float | None = None,
    z_step: float | None = None,
    predicted_mpp: float | None = None,
    truth_mpp: float | None = None,
    predicted_is: str | None = None,
    truth_is: str | None = None,
    channels: Channels | None = None,
    axes: str | None = None,
    segmenter: str = "cellpose",
    weights: str | os.PathLike[str] | None = None,
    diameter: float = 8.0,
    iou: float = 0.5,
    viewer: str | os.PathLike[str] | None = None,
    input: ImageSource | None = None,
) -> dict[str, Any]:
    """Compare nuclei with the true ones. Each side is a label volume, or an image in which they are first found.

    Args:
        mpp: Fills in where a file has no pixel size, as does `z_step`. Each side's own option overrides its file.
        predicted_is: "labels", "he" or "fluorescence", as is `truth_is`. By default the pixels tell.
        channels: The nuclear channel of the truth.
        iou: The least intersection over union at which a nucleus is kept.
        viewer: An HTML page to write, with the nuclei outlined.
        input: What the viewer shows beside the stain. By default the truth.

    Returns:
        `dice`, `hd95_um`, `mean_volume_um3`, `f1`, `invented`, `missed` and more, and what each side was taken for.
    """
    check_positive(iou=iou)
    check_share("iou", iou)
    finder = Segmenter(segmenter, weights, diameter)
    ours, theirs = (
        open_image(open_image(source, mpp=own, axes=stated_axes(source, axes)), mpp=mpp, z_step=z_step, override=False)
        for source, own in ((predicted, predicted_mpp), (truth, truth_mpp))
    )
    images = same_field(ours, theirs.select_channels(channels))
    beside = images[1] if input is None else open_image(input, axes=stated_axes(input, axes))
    if viewer is not None:
        check_page(Path(viewer))
    kinds = []
    for image, flag, kind in zip(images, ("predicted-is", "truth-is"), (predicted_is, truth_is), strict=True):
        kinds.append(kind or ("labels" if looks_like_labels(image) else modality_of(image, None)))
        check_choice(flag, kinds[-1], ("labels", *MODALITIES))
    found, true = (
        read_labels(x) if kind == "labels" else finder(x, kind) for x, kind in zip(images, kinds, strict=True)
    )
    true, flat = resize_labels(true, found.shape), int(len(found) == 1)
    scores = nuclei_scores(found[0] if flat else found, true[0] if flat else true, spacing_of(images[0])[flat:], iou)
    scores |= {"predicted_is": kinds[0], "truth_is": kinds[1]}
    scores |= {} if set(kinds) == {"labels"} else {"segmenter": segmenter}
    if viewer is not None:
        ours_matched, theirs_matched = match_nuclei(found, true, iou)
        outlines = [
            Outlines("kept", found, ours_matched.labels[ours_matched.matched]),
            Outlines("invented", found, ours_matched.labels[~ours_matched.matched]),
            Outlines("missed", true, theirs_matched.labels[~theirs_matched.matched]),
        ]
        shown = {"Dice": "dice", "HD95 in µm": "hd95_um", "F1": "f1"}
        facts = {title: f"{scores[key]:.3g}" for title, key in shown.items() if not math.isnan(scores[key])}
        write_viewer(Path(viewer), beside, images[0], outlines, facts)
    return scores
