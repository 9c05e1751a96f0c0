"""Self-contained HTML pages. Jinja escapes every value, so a user's text stays text."""

import base64
from collections.abc import Iterable, Mapping, Sequence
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
    table: Sequence[Mapping[str, object]] = ()
    tiles: Mapping[str, np.ndarray] = field(default_factory=dict)  # Small pictures, in a row.
    links: Mapping[str, str] = field(default_factory=dict)  # To our own files, by their text.
    folded: bool = False  # Only its title shows until it is clicked.


def data_url(picture: np.ndarray, quality: int = 85) -> str:
    encoded = BytesIO()
    PIL.Image.fromarray(picture).save(encoded, "JPEG", quality=quality, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def render(path: Path, template: str, **values: object) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("slidefree.reports"), autoescape=True)
    environment.get_template(template).stream(**values, data_url=data_url, version=__version__).dump(str(path), "utf-8")


def write_page(path: Path, title: str, sections: Iterable[Section]) -> None:
    """The sections are written as they come, so a generator of them needs the memory of one."""
    render(path, "page.html", title=title, sections=sections)


def save_figure(path: Path, picture: np.ndarray) -> np.ndarray:
    """Keep a page's picture as a PNG file too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(picture).save(path, compress_level=1)
    return picture
