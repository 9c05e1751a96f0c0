"""The parts of OME-XML that slidefree uses."""

import re
from dataclasses import dataclass, field
from xml.etree import ElementTree

from slidefree.imaging.image import Acquisition
from slidefree.imaging.readers.units import to_micrometres

Spacing = tuple[float | None, float | None, float | None]  # x, y, z in µm.
SIDE_PICTURE = re.compile("label|macro|thumbnail|overview|preview", re.IGNORECASE)


@dataclass(frozen=True)
class OmeMetadata:
    names: tuple[str | None, ...] = ()
    spacing: Spacing = (None, None, None)
    acquisition: Acquisition = field(default_factory=Acquisition)


def parse_ome(xml: str) -> OmeMetadata:
    root = ElementTree.fromstring(xml)
    images = root.findall("{*}Image")
    main = next((image for image in images if not SIDE_PICTURE.search(image.get("Name", ""))), images[0])
    pixels, channels = main.findall("{*}Pixels")[0], main.findall("{*}Pixels/{*}Channel")

    def length(element: ElementTree.Element, name: str, default_unit: str) -> float | None:
        return to_micrometres(element.get(name), element.get(f"{name}Unit", default_unit))

    x, y, z = (length(pixels, f"PhysicalSize{axis}", "µm") for axis in "XYZ")
    used = [settings.get("ID") for settings in main.findall("{*}ObjectiveSettings")]
    apertures = {lens.get("LensNA") for lens in root.findall(".//{*}Objective") if not used or lens.get("ID") in used}
    na = apertures.pop() if len(apertures) == 1 else None
    wavelengths = tuple(length(channel, "EmissionWavelength", "nm") for channel in channels)
    acquisition = Acquisition(float(na) if na else None, wavelengths, _stage(pixels.find("{*}Plane")))
    return OmeMetadata(tuple(channel.get("Name") for channel in channels), (x, y, z), acquisition)


def _stage(plane: ElementTree.Element | None) -> tuple[float, float] | None:
    """A position with no unit is in "reference frames", which have no known length."""
    if plane is None:
        return None
    x, y = plane.get("PositionX"), plane.get("PositionY")
    x_unit, y_unit = (to_micrometres(1, plane.get(f"Position{axis}Unit")) for axis in "XY")
    return (float(x) * x_unit, float(y) * y_unit) if x and y and x_unit and y_unit else None
