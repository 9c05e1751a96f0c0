"""SIMPLER: one ViT encoder for H&E and a slide-free modality."""

from .configuration_simpler import SimplerConfig
from .image_processing_simpler import SimplerImageProcessor
from .modeling_simpler import SimplerModel
from .pretraining_simpler import SimplerForPreTraining

__all__ = ["SimplerConfig", "SimplerForPreTraining", "SimplerImageProcessor", "SimplerModel"]
