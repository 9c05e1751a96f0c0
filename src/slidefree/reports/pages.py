"""Self-contained HTML pages. Jinja escapes every value, so a user's text stays text."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path

import jinja2
import numpy as np
import PIL.Image

from slidefree import __version__


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)
    pictures: Mapping[str, np.ndarray] = field(default_factory=dict)  # uint8 RGB, by caption.


def _data_url(picture: np.ndarray) -> str:
    encoded = BytesIO()
    PIL.Image.fromarray(picture).save(encoded, "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("slidefree.reports"), autoescape=True)
    page = environment.get_template("page.html")
    path.write_text(page.render(title=title, sections=sections, data_url=_data_url, version=__version__), "utf-8")
