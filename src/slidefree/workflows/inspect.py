"""`slidefree inspect`."""

from typing import Any

from slidefree.imaging import ImageSource, open_image


def inspect(
    file: ImageSource, *, mpp: float | None = None, z_step: float | None = None, axes: str | None = None
) -> dict[str, Any]:
    """What slidefree understands of an image, without reading its pixels. Unknown spacings are None."""
    image = open_image(file, mpp=mpp, z_step=z_step, axes=axes)
    return {
        "axes": image.axes,
        "shape": list(image.shape),
        "dtype": image.dtype.name,
        "mpp": image.mpp,
        "z_step": image.z_step,
        "channels": list(image.channel_names),
        "levels": [[level.height, level.width] for level in image.levels],
        "origin": list(image.origin),
    }
