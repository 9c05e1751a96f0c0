"""The SIMPLER encoder."""

from typing import Any

from torch import Tensor, nn
from transformers import Dinov2Model, Dinov2PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from .configuration_simpler import SimplerConfig


class SimplerModel(Dinov2PreTrainedModel):
    """Embeds tiles. `pooler_output` is the class token after the final norm, (N, D).

    Example:
        >>> model = SimplerModel.from_pretrained(folder)
        >>> processor = SimplerImageProcessor.from_pretrained(folder)
        >>> model(**processor(tile, return_tensors="pt")).pooler_output
    """

    config: SimplerConfig

    def __init__(self, config: SimplerConfig) -> None:
        super().__init__(config)
        # Wrapped, not subclassed: transformers renames stored keys by class name, and a subclass would silently
        # lose its attention weights. The attribute must be called as `base_model_prefix` says.
        self.dinov2 = Dinov2Model(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.dinov2.get_input_embeddings()

    def forward(self, pixel_values: Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        """Embed normalised (N, 3, H, W) tiles. Other arguments are those of `Dinov2Model`."""
        height, width = pixel_values.shape[-2:]
        if height % self.config.patch_size or width % self.config.patch_size:
            raise ValueError(
                f"The tiles are {height} x {width}, and the encoder would drop their edges. "
                f"Resize them to a multiple of {self.config.patch_size}, as the image processor does."
            )
        return self.dinov2(pixel_values, **kwargs)


SimplerModel.register_for_auto_class("AutoModel")
