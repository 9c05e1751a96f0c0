"""Model and dataset cards, written from what a run did. They hold no path, slide name or patient."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import DatasetCardData, EvalResult, ModelCardData, hf_hub_download
from huggingface_hub.repocard import metadata_load

from slidefree import __version__

CARD, CURVES, REPOSITORY = "README.md", "curves.png", "YOUR-ORG/YOUR-REPOSITORY"  # `publish` fills that in.
TASKS = {
    "simpler": "image-feature-extraction",
    "stainer": "image-to-image",
    "classifier": "image-classification",
    "segmenter": "image-segmentation",
}
STAMP = re.compile(r"<!-- slidefree (\w+) -->\n\Z")


def inert(value: object) -> str:
    """As text that Markdown and HTML show and do not obey."""
    text = f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[&<>|*`\[\]\\$~:@]|(?<!\w)_", lambda found: f"&#{ord(found[0])};", text)


def inherited(init: str | None) -> dict[str, str]:
    """The licence of the starting weights and their Hub name, as their own card gives them."""
    if init is None:
        return {}
    local, metadata = Path(init).is_dir(), {}
    with suppress(OSError, ValueError, yaml.YAMLError):
        metadata = metadata_load(Path(init, CARD) if local else hf_hub_download(init, CARD)) or {}
    keys = "license", "license_name", "license_link", *["base_model"] * local
    kept = {key: metadata[key] for key in keys if isinstance(metadata.get(key), str)}
    return {"license": "unknown"} | kept | ({} if local else {"base_model": init})


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    kind: str  # One of TASKS.
    trained: bool = True
    data: Mapping[str, object] = field(default_factory=dict)
    recipe: Mapping[str, object] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)
    scored_on: str = "validation"
    origin: Mapping[str, Any] = field(default_factory=dict)  # From `inherited`.
    curves: bool = False
    remark: str = ""  # Ours, in Markdown.


def _render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("slidefree.hub"), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["inert"] = inert
    body = environment.get_template(template).render(**values, version=__version__, repository=REPOSITORY) + "\n\n"
    return body + f"<!-- slidefree {hashlib.sha256(body.encode()).hexdigest()[:16]} -->\n"


def model_card(facts: ModelFacts) -> str:
    results = [
        EvalResult(TASKS[facts.kind], "private", f"The {facts.scored_on} part of its own data", name, float(value))
        for name, value in facts.scores.items()
    ]
    metadata = ModelCardData(
        library_name=None if facts.kind == "segmenter" else "transformers",
        pipeline_tag=TASKS[facts.kind],
        tags=["slidefree", "pathology", facts.kind],
        model_name=REPOSITORY if results else None,
        eval_results=results or None,
        **facts.origin,
    )
    return _render(f"{facts.kind}.md", metadata=metadata.to_yaml(), **vars(facts))


def dataset_card(command: str, counts: Mapping[str, Mapping[str, int]], settings: Mapping[str, Any]) -> str:
    """With no `counts`, it describes the format of a dataset that does not exist yet."""
    listing = [
        {
            "config_name": config,
            "default": i == 0,
            "data_files": [{"split": split, "path": f"{config}/{split}-*.parquet"} for split in splits],
        }
        for i, (config, splits) in enumerate(counts.items())
    ]
    metadata = DatasetCardData(tags=["slidefree", "pathology"], configs=listing or None).to_yaml()
    sizes = {key: settings[key] for key in ("tile_size", "tile_mpp") if settings.get(key)}
    return _render("dataset.md", metadata=metadata, paired=command == "dataset pairs", counts=counts, sizes=sizes)


def write_card(staged: Path, text: str, target: Path) -> None:
    """Into the folder that replaces `target`'s files. A card that the user has edited stays, with ours beside it."""
    earlier = (target / CARD).read_text("utf-8", "replace") if (target / CARD).is_file() else None
    stamp = STAMP.search(earlier or "")
    untouched = stamp and hashlib.sha256(stamp.string[: stamp.start()].encode()).hexdigest().startswith(stamp[1])
    if earlier is not None and not untouched:
        (staged / CARD).write_bytes((target / CARD).read_bytes())
    (staged / (CARD if earlier is None or untouched else "README.generated.md")).write_text(text, "utf-8")
