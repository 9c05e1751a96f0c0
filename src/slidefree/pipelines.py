"""Pipelines that keep 16-bit input whole. Importing this module registers them with transformers.

    pipeline("virtual-staining", model="org/bit-stainer", trust_remote_code=False)("stack.tif", mpp=0.25)
    pipeline("slide-feature-extraction", model="org/simpler-vitl16")("sim.ome.tif").features

Each takes a path, an array or a Pillow image, and the options of `slidefree.stain` or `slidefree.embed`.
"""

from typing import Any

import numpy as np
import PIL.Image
from transformers import AutoModel, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

import slidefree.models  # noqa: F401
from slidefree.workflows.embed import embed
from slidefree.workflows.stain import stain


class _WholeImagePipeline(Pipeline):
    """Scaling and tiling belong to a whole slide or volume, so all the work is one call."""

    _load_image_processor = _load_tokenizer = _load_processor = _load_feature_extractor = False

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], ...]:
        return {}, options, {}

    def preprocess(self, image: Any) -> dict[str, Any]:
        return {"image": np.asarray(image) if isinstance(image, PIL.Image.Image) else image}

    def postprocess(self, outputs: dict[str, Any]) -> Any:
        return outputs["result"]


class VirtualStainingPipeline(_WholeImagePipeline):
    def _forward(self, inputs: dict[str, Any], **options: Any) -> dict[str, Any]:
        return {"result": stain(inputs["image"], model=self.model, **options)}


class SlideFeaturePipeline(_WholeImagePipeline):
    def _forward(self, inputs: dict[str, Any], **options: Any) -> dict[str, Any]:
        return {"result": embed(inputs["image"], model=self.model, **options)}


for _task, _class in {
    "virtual-staining": VirtualStainingPipeline,
    "slide-feature-extraction": SlideFeaturePipeline,
}.items():
    PIPELINE_REGISTRY.register_pipeline(_task, pipeline_class=_class, pt_model=AutoModel, type="image")
