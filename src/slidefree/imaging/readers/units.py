"""Recorded spacings, in µm."""

import math
from dataclasses import replace

from slidefree.imaging.image import Image
from slidefree.imaging.resample import SAME_SCALE

_SPELLINGS = {
    1e-4: "å angstrom",
    1e-3: "nm nanometer nanometre",
    1.0: "um μm micron micrometer micrometre \\u00b5m \\u03bcm",  # ImageJ writes the escape as text.
    1e3: "mm millimeter millimetre",
    1e4: "cm centimeter centimetre",
    25_400.0: "in inch inche",
    1e6: "m meter metre",
}
MICROMETRES = {spelling: factor for factor, spellings in _SPELLINGS.items() for spelling in spellings.split()}

# Coarser pixels are a drawing program's default: 72, 96, 300 and 600 dpi are 353, 265, 85 and 42 µm.
MAX_PLAUSIBLE_MPP = 20.0


def to_micrometres(value: object, unit: object) -> float | None:
    """None unless the value is a positive length in a known unit."""
    factor = MICROMETRES.get(str(unit).strip().casefold().removesuffix("s"))  # Folding maps the micro sign onto mu.
    if factor is None or value is None:
        return None
    length = float(str(value)) * factor
    return float(f"{length:.9g}") if 0 < length < math.inf else None  # 250 nm is 0.25, to the last bit.


def with_spacing(image: Image, x: float | None, y: float | None, z: float | None = None) -> Image:
    """Attach the recorded spacing in µm, as far as it can be believed."""
    image = replace(image, z_step=z if image.is_stack else None)
    if x is None:
        return image
    if x > MAX_PLAUSIBLE_MPP:
        return replace(image, no_mpp_reason=f"the recorded pixel size, {x:.4g} µm, is a screen or print setting")
    if y is not None and abs(y / x - 1) > SAME_SCALE:
        return replace(image, no_mpp_reason=f"the recorded pixels are not square ({x:g} x {y:g} µm)")
    return replace(image, mpp=x)
