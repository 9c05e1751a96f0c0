"""Batches as large as the device's memory allows."""

from collections.abc import Callable

import torch
from torch import Tensor

from slidefree.errors import InputError
from slidefree.progress import note


class Backoff:
    """Runs a network on at most `size` samples at a time, and halves that whenever memory runs out."""

    def __init__(self, network: Callable[[Tensor], Tensor], size: int) -> None:
        self.network, self.size = network, size

    def __call__(self, samples: Tensor) -> Tensor:
        while True:
            try:
                parts = [self.network(part) for part in samples.split(self.size)]
                return parts[0] if len(parts) == 1 else torch.cat(parts)
            except torch.OutOfMemoryError:
                self.size = min(self.size, len(samples))
            # Outside the handler, whose traceback holds the tensors of the failed pass.
            if self.size == 1:
                raise InputError("The GPU's memory does not hold even one tile. Close other programs that use it.")
            self.size //= 2
            torch.cuda.empty_cache()
            note(f"The GPU's memory ran out. Going on with batches of {self.size}.")
