"""The stainer's configuration."""

from typing import Any

from transformers import PreTrainedConfig


class BitStainerConfig(PreTrainedConfig):
    """A U-Net with a transformer bottleneck and a style-modulated decoder. The defaults are the paper's sizes.

    Args:
        widths: Channels at each level of the U-Net. Each level halves the image.
        hidden_size: Width of the transformer and of the style vector. By default the last of `widths`.
        intermediate_size: Width of its feed-forward layers. By default four times `hidden_size`.
        position_size: Width of its position embedding. By default `hidden_size`.
        fusion: How the stored H&E prototype enters the style: "adain", or "add" for some converted checkpoints.
        context_slices: How many neighbouring slices it takes. The processor says where they lie.
        volume_style: Whether `slidefree stain` gives all tiles of a volume their mean style.
        tile_overlap: The least share of a tile that `slidefree stain` blends with the next.
        tile_size: Side of the training tiles. Attention and the style span a tile, so staining uses the same.
        mpp: Training pixel size in µm, to which inputs are resampled. None takes inputs as they are.
    """

    model_type = "bit_stainer"

    widths: list[int] | tuple[int, ...] = (48, 96, 192, 384)
    num_hidden_layers: int = 12
    num_attention_heads: int = 6
    hidden_size: int | None = None
    intermediate_size: int | None = None
    position_size: int | None = None
    fusion: str = "adain"
    context_slices: int = 0
    volume_style: bool = False
    tile_overlap: float = 0.1
    tile_size: int = 512
    mpp: float | None = None
    initializer_range: float = 0.02
    format_version: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        self.widths = list(self.widths)
        self.hidden_size = self.hidden_size or self.widths[-1]
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        self.position_size = self.position_size or self.hidden_size
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"num_attention_heads is {self.num_attention_heads}; it must divide {self.hidden_size}.")
        if self.tile_size % self.size_multiple:
            raise ValueError(f"tile_size is {self.tile_size}; it must be a multiple of {self.size_multiple}.")
        if self.fusion not in ("adain", "add"):
            raise ValueError(f"fusion is {self.fusion!r}; choose 'adain' or 'add'.")
        super().__post_init__(**kwargs)

    @property
    def size_multiple(self) -> int:
        return int(2 ** len(self.widths))


BitStainerConfig.register_for_auto_class()
