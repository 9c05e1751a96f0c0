"""Run by another environment's python: prints the seconds that LazySlide takes to embed a whole slide."""

import sys
import time

import lazyslide
import torch
from torchvision.transforms import v2
from transformers import AutoModel


class Pooled(torch.nn.Module):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(folder)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=tiles).pooler_output


def main(slide: str, model: str) -> None:
    from shapely import box
    from wsidata import open_wsi
    from wsidata.io import add_tissues

    steps = [v2.ToImage(), v2.Resize(224), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.22] * 3)]
    start, opened = time.perf_counter(), open_wsi(slide, store=None)
    opened.set_mpp(0.5)
    add_tissues(opened, "tissues", [box(0, 0, *opened.properties.shape[::-1])])
    lazyslide.pp.tile_tissues(opened, 256, mpp=0.5)
    lazyslide.tl.feature_extraction(opened, Pooled(model), model_name="ours", transform=v2.Compose(steps))
    seconds, wanted = time.perf_counter() - start, opened.properties.shape[0] * opened.properties.shape[1] / 256**2
    print(seconds * wanted / len(opened["tiles"]))  # It may leave out tiles at the edge.


if __name__ == "__main__":
    main(*sys.argv[1:])
