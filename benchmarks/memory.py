"""Peak memory for a 100,000 px slide and a 200 x 4,000 x 4,000 volume, with tiny models. It needs 20 GB of disk."""

import tempfile
from pathlib import Path

import slidefree
from benchmarks.common import parser, run_cli
from benchmarks.inputs import write_slide, write_stack
from slidefree.models.stainer import CompactStainerConfig, CompactStainerModel


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--depth", type=int, default=200)
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        config = slidefree.SimplerConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=1, image_size=32)
        slidefree.SimplerModel(config).save_pretrained(work / "encoder")
        slide = write_slide(work / "slide.tif", 100_000, tissue_share=0.5)
        seconds, peak = run_cli("embed", slide, "--model", work / "encoder", "--out", work / "features")
        print(f"100,000 px slide, half of it tissue: {peak:.2f} GB, {seconds:.0f} s", flush=True)
        slide.unlink()

        CompactStainerModel(CompactStainerConfig(widths=(4, 4), dilations=())).save_pretrained(work / "stainer")
        stack = write_stack(work / "stack.ome.tif", (options.depth, 4000, 4000))
        seconds, peak = run_cli("stain", stack, "--model", work / "stainer", "--out", work / "stained.ome.tif")
        print(f"{options.depth} x 4,000 x 4,000 volume: {peak:.2f} GB, {seconds:.0f} s")


if __name__ == "__main__":
    main()
