"""SIMPLER's configuration."""

from transformers import Dinov2Config


class SimplerConfig(Dinov2Config):
    """A DINOv2-style ViT, ViT-L/16 by default. `model_type` stays `dinov2`, so that stock transformers loads it.

    Args:
        tile_size: Side in pixels of the tiles that the encoder was trained on, before resizing to `image_size`.
        tile_mpp: Pixel size of those tiles in µm.
        layout_side: The first `layout_size` features describe a grid of so many regions a side.
        head_size: Hidden width of the DINO head. The domain head has half of it. These last four fields matter
            only to `SimplerForPreTraining`.
        num_prototypes: Outputs of the DINO head.
        projection_size: Outputs of the contrastive head. With 0 the embedding itself is contrasted.
        decoder_width: Of a decoder's first layer. Each next one has half.
    """

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    patch_size: int = 16
    tile_size: int = 256
    tile_mpp: float = 0.5
    layout_side: int = 0
    layout_size: int = 0
    head_size: int = 2048
    num_prototypes: int = 65_536
    projection_size: int = 128
    decoder_width: int = 512
    format_version: int = 1


SimplerConfig.register_for_auto_class()
