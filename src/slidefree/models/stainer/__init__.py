"""The BIT stainer: label-free phase images to virtual H&E."""

from .configuration_bit_stainer import BitStainerConfig
from .image_processing_bit_stainer import BitStainerImageProcessor
from .modeling_bit_stainer import BitStainerModel

__all__ = ["BitStainerConfig", "BitStainerImageProcessor", "BitStainerModel"]
