"""`slidefree register`."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidefree.imaging import ImageSource, open_image
from slidefree.imaging.readers import open_plane
from slidefree.imaging.registration.align import align
from slidefree.imaging.registration.features import Side
from slidefree.imaging.registration.landmarks import landmark_affine
from slidefree.imaging.scratch import with_pyramid
from slidefree.imaging.tissue import detect_tissue
from slidefree.imaging.transform import warped
from slidefree.imaging.write import write_image
from slidefree.outputs import check_folder, check_not_input, folder_is_current, staged_folder
from slidefree.progress import note
from slidefree.provenance import make_record
from slidefree.reports.registration import trusted_share, write_report

FILES = REGISTERED, TRANSFORM, REPORT, CONFIDENCE = (
    "registered.ome.tif",
    "transform.json",
    "report.html",
    "confidence.ome.tif",
)


def register(
    fixed: ImageSource,
    moving: ImageSource,
    *,
    out: str | os.PathLike[str],
    mpp: float | None = None,
    z_step: float | None = None,
    fixed_mpp: float | None = None,
    moving_mpp: float | None = None,
    landmarks: str | os.PathLike[str] | None = None,
    z: int | None = None,
    axes: str | None = None,
) -> dict[str, Any]:
    """Align `moving` to `fixed`, across modalities, rotation, mirroring and scale, or refuse if they do not match.

    Writes `registered.ome.tif` on the fixed grid, `transform.json`, `confidence.ome.tif` and `report.html`.

    Args:
        mpp: Pixel size in µm, for whichever file records none.
        fixed_mpp: The fixed image's, in place of its own.
        moving_mpp: The moving image's, in place of its own.
        landmarks: A table of `fixed_x`, `fixed_y`, `moving_x` and `moving_y` in pixels, to start from.
        z: Which slice, of whichever image is a stack.
        axes: What the stored axes of the image that is not RGB are, where the file does not say.

    Returns:
        The content of `transform.json`.
    """
    folder, table = Path(out), [] if landmarks is None else [Path(landmarks)]
    images = [
        open_plane(source, own, fill_mpp=mpp, z_step=z_step, z=z, axes=axes)
        for source, own in ((fixed, fixed_mpp), (moving, moving_mpp))
    ]
    sizes = {
        "fixed_mpp": images[0].require_mpp("--fixed-mpp or --mpp"),
        "moving_mpp": images[1].require_mpp("--moving-mpp or --mpp"),
    }
    start = landmark_affine(table[0], *images) if table else None
    inputs = [*images[0].files, *images[1].files, *table]
    request = make_record("register", inputs=inputs, model_sha256=None, z=z, axes=axes, **sizes)
    for name in FILES:
        check_not_input(folder / name, inputs)
    check_folder(folder, FILES)
    if all(image.files for image in images) and folder_is_current(folder, request):
        note(f"{folder}: already done.")
        return dict(json.loads((folder / TRANSFORM).read_bytes()))

    with with_pyramid(images[0]) as fixed_image, with_pyramid(images[1]) as moving_image:
        ours, theirs = (Side(image, detect_tissue(image)) for image in (fixed_image, moving_image))
        alignment = align(ours, theirs, start)
        result = {
            "format_version": 1,
            "error_um": alignment.error_um,
            "trusted_share": trusted_share(alignment),
            "matched_at_mpp": alignment.level_mpp,
            "rotation_degrees": alignment.transform.rotation_degrees,
            "mirrored": alignment.transform.mirrored,
            **sizes,
            **alignment.transform.to_json(),
        }
        note(f"Estimated error {alignment.error_um:.2g} µm; {result['trusted_share']:.0%} of the tissue is trusted.")
        registered = replace(warped(moving_image, alignment.transform, fill=theirs.tissue.background), mpp=ours.mpp)
        confidence = open_image(alignment.confidence, mpp=ours.mpp * fixed_image.width / alignment.confidence.shape[1])
        with staged_folder(folder, request) as staged:
            write_image(staged / REGISTERED, registered, request, description="Writing")
            write_image(staged / CONFIDENCE, confidence, request)
            (staged / TRANSFORM).write_text(json.dumps(result) + "\n", "utf-8")
            write_report(staged / REPORT, ours, theirs, alignment)
    return result
