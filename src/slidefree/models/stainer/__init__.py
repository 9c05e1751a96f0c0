"""The BIT stainer, which turns label-free phase images into virtual H&E, and its baselines."""

from typing import Any

from .configuration_baselines import CycleDiffusionConfig, CycleGanConfig, StableConfig
from .configuration_bit_stainer import BitStainerConfig
from .configuration_compact import CompactStainerConfig
from .image_processing_bit_stainer import BitStainerImageProcessor
from .modeling_bit_stainer import BitStainerModel
from .modeling_compact import CompactStainerModel
from .modeling_cyclediffusion import CycleDiffusionStainerModel
from .modeling_cyclegan import CycleGanStainerModel
from .modeling_stable import StableStainerModel

STAINERS: dict[Any, Any] = {
    BitStainerConfig: BitStainerModel,
    CompactStainerConfig: CompactStainerModel,
    CycleGanConfig: CycleGanStainerModel,
    StableConfig: StableStainerModel,
    CycleDiffusionConfig: CycleDiffusionStainerModel,
}

__all__ = ["STAINERS", "BitStainerConfig", "BitStainerImageProcessor", "BitStainerModel"]
