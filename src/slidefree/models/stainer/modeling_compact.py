"""A stainer that learns from pairs in minutes, and runs at a microscope's frame rate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_compact import CompactStainerConfig
from .modeling_bit_stainer import BitStainerOutput, depth_features, padded

INPUT_GAIN = 5  # Brings a preprocessed slice to about unit variance.
PALE = 2.0  # A logit.


class CompactStainerModel(PreTrainedModel):
    """It has no normalisation, attention or style, so tiles join without seams and slices do not flicker."""

    config: CompactStainerConfig
    main_input_name = "pixel_values"

    def __init__(self, config: CompactStainerConfig) -> None:
        super().__init__(config)
        fine, coarse = config.widths
        self.stem = nn.Conv2d(3 + config.context_slices, fine, 4, 2, 1)
        self.before, self.after = (nn.Conv2d(fine, fine, 3, padding=1) for _ in range(2))
        self.down, self.up = nn.Conv2d(fine, coarse, 4, 2, 1), nn.Conv2d(coarse, fine, 1)
        self.blocks = nn.ModuleList(nn.Conv2d(coarse, coarse, 3, padding=d, dilation=d) for d in config.dilations)
        self.head = nn.Conv2d(fine, 3 * 4, 3, padding=1)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d):
            module.reset_parameters()
        if module is self.head and not getattr(self.head.weight, "_is_hf_initialized", False):
            # The four pixels of each cell start equal, or a chequered pattern lingers (Aitken et al., 2017).
            self.head.weight.copy_(self.head.weight[::4].repeat_interleave(4, 0) / 10)
            # From grey, the rush towards a pale target overshoots to where the sigmoid is flat, for good.
            self.head.get_parameter("bias").fill_(PALE)

    def forward(self, pixel_values: Tensor, context_values: Tensor | None = None) -> BitStainerOutput:
        """Takes and gives what `BitStainerModel` does."""
        depth = depth_features(pixel_values, context_values, self.config.context_slices)
        x = torch.cat([INPUT_GAIN * (pixel_values - 0.5), depth], 1).to(self.stem.weight.dtype)
        x = self.stem(padded(x, self.config.size_multiple).contiguous(memory_format=torch.channels_last)).relu()
        x = x + self.before(x).relu()
        coarse = self.down(x).relu()
        for block in self.blocks:
            coarse = coarse + block(coarse).relu()
        x = x + F.interpolate(self.up(coarse), scale_factor=2, mode="bilinear")
        images = F.pixel_shuffle(self.head(x + self.after(x).relu()), 2).float().sigmoid()
        return BitStainerOutput(images=images[..., : pixel_values.shape[2], : pixel_values.shape[3]].contiguous())


CompactStainerModel.register_for_auto_class("AutoModel")
