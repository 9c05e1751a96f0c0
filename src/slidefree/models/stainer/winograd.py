"""3 x 3 convolutions in a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3), after Lavin and Gray (2016).

With AVX2, direct convolution already runs at the peak of the arithmetic, so only less arithmetic is faster.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEAST_CHANNELS = 192  # With fewer, the transforms cost more than they save.
ON_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"

# The transforms for the points 0, 1, -1, 2, -2 and infinity.
_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
INPUT, KERNEL, OUTPUT = (np.kron(matrix, matrix).astype(np.float32) for matrix in (_INPUT, _KERNEL, _OUTPUT))


def winograd(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Of an (N, C, H, W) map whose sides 4 divides, with zero padding."""
    count, channels, height, width = x.shape
    pixels = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    numbers = np.arange(count * (height + 2) * (width + 2)).reshape(pixels.shape[:3])
    patches = np.lib.stride_tricks.sliding_window_view(numbers, (6, 6), (1, 2))[:, ::4, ::4].reshape(-1, 36).T
    gathered = pixels.reshape(-1, channels).index_select(0, torch.from_numpy(patches.ravel()))
    spectra = torch.from_numpy(INPUT) @ gathered.view(36, -1)
    kernels = torch.from_numpy(KERNEL) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    products = spectra.view(36, -1, channels) @ kernels.view(36, channels, -1)
    tiles = (torch.from_numpy(OUTPUT) @ products.flatten(1)).view(4, 4, count * height // 4, width // 4, -1)
    return (tiles.permute(2, 0, 3, 1, 4).reshape(count, height, width, -1) + bias).permute(0, 3, 1, 2)


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        # Its transforms magnify rounding errors, which only float32 can afford.
        exact = input.is_cpu and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        fits = all(side % 4 == 0 and side >= 32 for side in input.shape[2:])
        if not (ON_AVX2 and exact and fits and min(self.in_channels, self.out_channels) >= LEAST_CHANNELS):
            return super().forward(input)
        assert self.bias is not None
        y = winograd(input, self.weight, self.bias)
        return y.contiguous() if self.training else y
