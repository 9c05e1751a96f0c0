"""The stainer's generator, with style fusion."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from .configuration_bit_stainer import BitStainerConfig
from .layers_bit_stainer import Bottleneck, DecoderLevel, EncoderLevel, ModulatedConv, TransformerBlock, activate

DEPTH_GAIN = 6  # Brings the changes through focus to about unit variance.


@dataclass
class BitStainerOutput(ModelOutput):
    """
    Args:
        images: (N, 3, H, W) in [0, 1].
        style: (N, D), before fusion.
        hidden_states: On request, the skip of each level, largest first, and then the bottleneck's output.
    """

    images: Tensor | None = None
    style: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None


def padded(images: Tensor, multiple: int) -> Tensor:
    """With the last row and column repeated until both sides divide by `multiple`."""
    below, right = (-side % multiple for side in images.shape[-2:])
    return F.pad(images, (0, right, 0, below), mode="replicate") if right or below else images


def depth_features(pixel_values: Tensor, context_values: Tensor | None, count: int) -> Tensor:
    """(N, count, H, W): the odd and the even part of the change through focus, which a single image lacks."""
    if context_values is None:
        return pixel_values.new_zeros(len(pixel_values), count, *pixel_values.shape[2:])
    if context_values.shape[1] != count:
        raise ValueError(f"context_values has {context_values.shape[1]} slices, and this model takes {count}.")
    before, after = (context_values - pixel_values[:, :1]).chunk(2, 1)
    return DEPTH_GAIN * torch.cat([after - before.flip(1), after + before.flip(1)], 1)


def adain(style: Tensor, prototype: Tensor, eps: float = 1e-6) -> Tensor:
    """Give each (N, D) style vector the mean and population standard deviation of the (D,) prototype (Eq. 3)."""
    centred, target = style - style.mean(-1, keepdim=True), prototype - prototype.mean()
    spread, target_spread = centred.square().mean(-1, keepdim=True).sqrt(), target.square().mean().sqrt()
    return centred / (spread + eps) * (target_spread + eps) + prototype.mean()


class BitStainerModel(PreTrainedModel):
    """Translates preprocessed phase images to H&E.

    The buffers `style_prototype` and `fusion_weight` hold the mean style of real H&E and how far each image's
    style is pulled towards it. Training sets them; a weight of 0 means no fusion.

    Example:
        >>> model = AutoModel.from_pretrained(folder, trust_remote_code=True)
        >>> processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
        >>> model(**processor(phase_slice)).images
    """

    config: BitStainerConfig
    main_input_name = "pixel_values"
    _supports_sdpa = True
    style_prototype: Tensor
    fusion_weight: Tensor

    def __init__(self, config: BitStainerConfig) -> None:
        super().__init__(config)
        assert config.hidden_size
        widths = list(zip([config.widths[0], *config.widths], config.widths, strict=False))
        self.stem = nn.Conv2d(3, config.widths[0], 3, padding=1)
        if config.context_slices:
            self.context = nn.Conv2d(config.context_slices, config.widths[0], 3, padding=1, bias=False)
        self.encoder = nn.ModuleList(EncoderLevel(outer, inner) for outer, inner in widths)
        self.bottleneck = Bottleneck(config)
        self.decoder = nn.ModuleList(DecoderLevel(outer, inner, config.hidden_size) for outer, inner in widths)
        self.head = nn.Conv2d(config.widths[0], 3, 1)
        self.register_buffer("style_prototype", torch.zeros(config.hidden_size))
        self.register_buffer("fusion_weight", torch.zeros(()))
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, TransformerBlock):
            init.xavier_uniform_(module.qkv.weight)
        if isinstance(module, TransformerBlock | ModulatedConv):
            init.zeros_(module.gate)
        elif isinstance(module, Bottleneck):
            init.normal_(module.style_token)
        elif isinstance(module, BitStainerModel):
            init.zeros_(module.style_prototype)
            init.zeros_(module.fusion_weight)
        elif module is getattr(self, "context", None):
            init.zeros_(self.context.weight)

    def fuse(self, style: Tensor) -> Tensor:
        """s + w (target - s), where the target is AdaIN(s, prototype), or the prototype itself in mode "add"."""
        s, prototype = style.float(), self.style_prototype.float()
        target = adain(s, prototype) if self.config.fusion == "adain" else prototype
        return (s + self.fusion_weight.float() * (target - s)).to(style.dtype)

    def forward(
        self,
        pixel_values: Tensor,
        context_values: Tensor | None = None,
        *,
        style: Tensor | None = None,
        fuse_style: bool = True,
        output_hidden_states: bool = False,
    ) -> BitStainerOutput:
        """Stain (N, 3, H, W) images in [0, 1], of any size.

        Args:
            context_values: (N, `context_slices`, H, W) neighbouring slices, from the processor.
            style: (1, D), in place of each image's own.
            fuse_style: For real phase images only.
        """
        (height, width), config = pixel_values.shape[-2:], self.config
        # Channels last is faster everywhere but in a CPU's backward pass, where it takes twice as long.
        layout = torch.contiguous_format if self.training and pixel_values.is_cpu else torch.channels_last

        def laid_out(x: Tensor) -> Tensor:
            return padded(x.to(self.stem.weight.dtype), config.size_multiple).contiguous(memory_format=layout)

        x = self.stem(laid_out(pixel_values))
        if config.context_slices:
            x = x + self.context(laid_out(depth_features(pixel_values, context_values, config.context_slices))) / 4
        x = activate(x)
        skips = []
        for level in self.encoder:
            x, skip = level(x)
            skips.append(skip)
        x, own = self.bottleneck(x)
        style = own if style is None else style
        hidden_states = (*skips, x) if output_hidden_states else None
        fused = self.fuse(style) if fuse_style else style
        x = x.contiguous(memory_format=layout)
        for level in reversed(self.decoder):
            x = level(x, skips.pop(), fused)
        # The sigmoid is in float32: bf16 has only 128 steps between 0.5 and 1, where H&E is.
        images = self.head(x).float().sigmoid()[..., :height, :width].contiguous()
        return BitStainerOutput(images=images, style=own, hidden_states=hidden_states)


BitStainerModel.register_for_auto_class("AutoModel")
