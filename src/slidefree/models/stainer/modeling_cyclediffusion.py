"""CycleDiffusion, as a stainer: the noise that explains an image in one domain draws its partner in the other."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_baselines import CycleDiffusionConfig
from .modeling_bit_stainer import BitStainerOutput, padded


def noise_schedule() -> Any:
    from diffusers import DDIMScheduler

    return DDIMScheduler(clip_sample=False)  # With clipping, decoding would not retrace the encoding.


class CycleDiffusionStainerModel(PreTrainedModel):
    config: CycleDiffusionConfig
    main_input_name = "pixel_values"

    def __init__(self, config: CycleDiffusionConfig) -> None:
        super().__init__(config)
        from diffusers import UNet2DModel

        plain = len(config.widths) - 1
        sizes = {
            "block_out_channels": tuple(config.widths),
            "down_block_types": ("DownBlock2D",) * plain + ("AttnDownBlock2D",),
            "up_block_types": ("AttnUpBlock2D",) + ("UpBlock2D",) * plain,
            "layers_per_block": 1 + (config.widths[0] >= 64),
            "norm_num_groups": min(32, config.widths[0] // 4),
            "attention_head_dim": min(64, config.widths[-1]),
        }
        self.source, self.target = UNet2DModel(**sizes), UNet2DModel(**sizes)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """diffusers has drawn them."""

    def forward(self, pixel_values: Tensor) -> BitStainerOutput:
        config, schedule, generator = self.config, noise_schedule(), torch.Generator().manual_seed(0)
        schedule.set_timesteps(config.sampling_steps)
        clean = 2 * padded(pixel_values, 2 ** (len(config.widths) - 1)).float() - 1

        def noise() -> Tensor:
            """The same for every image, so that the slices of a stack do not flicker."""
            return torch.randn(clean.shape[1:], generator=generator).to(clean).expand_as(clean)

        def levels(share: float) -> list[int]:
            return [t for t in schedule.timesteps.tolist() if t < share * len(schedule)]

        path = levels(config.strength)
        x = y = schedule.add_noise(clean, noise(), torch.tensor(path[0]))
        for t, previous in zip(path, [*path[1:], None], strict=True):
            z = torch.zeros_like(x)
            if previous is not None:
                a, b = schedule.alphas_cumprod[t], schedule.alphas_cumprod[previous]
                sigma = config.eta * ((1 - b) / (1 - a) * (1 - a / b)).sqrt()
                # With the true noise in place of a prediction, a DDIM step draws the source's next state.
                true = (x - a.sqrt() * clean) / (1 - a).sqrt()
                guess = self.source(x, t).sample.float()
                expected = schedule.step(guess, t, x, config.eta, variance_noise=z).prev_sample
                x = schedule.step(true, t, x, config.eta, variance_noise=noise()).prev_sample
                z = (x - expected) / sigma
            y = schedule.step(self.target(y, t).sample.float(), t, y, config.eta, variance_noise=z).prev_sample
        if path := levels(config.refinement):
            y = schedule.add_noise(y, noise(), torch.tensor(path[0]))
        for t in path:
            y = schedule.step(self.target(y, t).sample.float(), t, y, 1.0, variance_noise=noise()).prev_sample
        return BitStainerOutput(images=((y + 1) / 2).clamp(0, 1)[..., : pixel_values.shape[2], : pixel_values.shape[3]])


CycleDiffusionStainerModel.register_for_auto_class("AutoModel")
