"""SIMPLER: one ViT encoder for H&E and a slide-free modality."""

from .configuration_simpler import SimplerConfig
from .image_processing_simpler import SimplerImageProcessor
from .modeling_simpler import SimplerModel

__all__ = ["SimplerConfig", "SimplerImageProcessor", "SimplerModel"]
