"""Label images, as other programs and people save them."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from slidefree.errors import InputError
from slidefree.imaging.image import Image
from slidefree.imaging.nuclei.signal import check_size


def looks_like_labels(image: Image) -> bool:
    """Labels are whole numbers in flat patches. A camera's neighbouring pixels are seldom equal."""
    if image.channels > 1:
        return False
    check_size(image)
    same = pairs = 0
    for z in range(image.depth):
        plane = image.plane(z)[..., 0]
        if not (plane >= 0).all() or (plane.dtype.kind == "f" and (plane % 1).any()):
            return False
        inside = (plane[:, 1:] > 0) & (plane[:, :-1] > 0)
        same += int(np.count_nonzero(inside & (plane[:, 1:] == plane[:, :-1])))
        pairs += int(np.count_nonzero(inside))
    return same >= 0.8 * pairs


def read_labels(image: Image, *, by_slice: bool = False) -> np.ndarray:
    """(Z, Y, X) labels. In a mask with a single value, each connected part becomes a nucleus."""
    check_size(image)
    if image.channels > 1:
        raise InputError(
            f"{image.source}: has {image.channels} channels, and labels have one. Save them as plain numbers."
        )
    labels = image.volume()[..., 0]
    if labels.dtype.kind in "fi" and not ((labels >= 0) & (labels % 1 == 0)).all():
        raise InputError(
            f"{image.source}: has values that are not whole numbers from 0, so it holds no labels. Check it."
        )
    top = labels.max()
    if ((labels == 0) | (labels == top)).all():
        reach = ndimage.generate_binary_structure(3, 1)
        reach[[0, 2]] &= not by_slice
        return np.asarray(ndimage.label(labels, reach)[0])
    return labels.astype(np.int64) if labels.dtype.kind == "f" else labels


def describe_nuclei(labels: np.ndarray, spacing: Sequence[float]) -> list[dict[str, object]]:
    """A row for each of the (Z, Y, X) labels from 1: its centre from the image's corner, its size, and if it is cut."""
    rows = []
    axes = range(int(len(labels) == 1), 3)
    for number, box in enumerate(ndimage.find_objects(labels), 1):
        places = np.nonzero(labels[box] == number)
        row: dict[str, object] = {"nucleus": number}
        row |= {f"{'zyx'[a]}_um": round((box[a].start + places[a].mean() + 0.5) * spacing[a], 3) for a in axes[::-1]}
        row["area_um2" if len(labels) == 1 else "volume_um3"] = round(len(places[0]) * np.prod(spacing), 3)
        rows.append(
            row | {"cut_by_border": int(any(box[a].start == 0 or box[a].stop == labels.shape[a] for a in axes))}
        )
    return rows
