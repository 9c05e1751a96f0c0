"""The compact stainer's configuration."""

from transformers import PreTrainedConfig


class CompactStainerConfig(PreTrainedConfig):
    """A small convolutional stainer. `context_slices` and `mpp` are as in `BitStainerConfig`.

    Args:
        widths: Channels at a half and at a quarter of the image's size.
        dilations: Of the residual convolutions at a quarter.
        tile_size: Only bounds the memory: a pixel's stain depends on its neighbourhood alone.
    """

    model_type = "compact_stainer"

    widths: list[int] | tuple[int, ...] = (48, 96)
    dilations: list[int] | tuple[int, ...] = (1, 2, 3)
    context_slices: int = 0
    tile_size: int = 512
    mpp: float | None = None
    format_version: int = 1

    @property
    def size_multiple(self) -> int:
        return 4


CompactStainerConfig.register_for_auto_class()
