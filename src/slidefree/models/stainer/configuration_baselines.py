"""The configurations of the methods that the BIT paper compares itself with."""

from transformers import PreTrainedConfig


class CycleGanConfig(PreTrainedConfig):
    """CycleGAN's ResNet generator (Zhu et al., 2017). `tile_size` and `mpp` are as in `BitStainerConfig`."""

    model_type = "cyclegan_stainer"

    widths: list[int] | tuple[int, ...] = (64, 128, 256)
    num_hidden_layers: int = 9
    tile_size: int = 512
    mpp: float | None = None
    initializer_range: float = 0.02
    format_version: int = 1


class StableConfig(PreTrainedConfig):
    """STABLE's two U-Nets, which meet in `feature_size` channels at full resolution."""

    model_type = "stable_stainer"

    widths: list[int] | tuple[int, ...] = (64, 128, 256, 512, 1024)
    feature_size: int = 8
    tile_size: int = 256
    mpp: float | None = None
    format_version: int = 1


class CycleDiffusionConfig(PreTrainedConfig):
    """A noise predictor for each domain (Wu and De la Torre, 2023). The sampling is their cat-to-dog setting.

    Args:
        sampling_steps: Into which the 1,000 noise levels are divided.
        strength: The share of the levels from which translation starts.
        refinement: The share to which the result is noised again, to be denoised with eta 1.
    """

    model_type = "cyclediffusion_stainer"

    widths: list[int] | tuple[int, ...] = (128, 128, 256, 256, 512)
    sampling_steps: int = 1000
    eta: float = 0.1
    strength: float = 0.85
    refinement: float = 0.1
    tile_size: int = 256
    mpp: float | None = None
    format_version: int = 1


for _config in (CycleGanConfig, StableConfig, CycleDiffusionConfig):
    _config.register_for_auto_class()
