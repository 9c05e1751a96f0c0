"""`slidefree convert`."""

import os
from pathlib import Path

from slidefree.data.authors_layout import AUTHORS_VOXEL
from slidefree.errors import InputError, check_choice, check_positive
from slidefree.hub import convert_stainer, convert_timm
from slidefree.hub.checkpoints import read_weights
from slidefree.inference.loading import model_sha256, quiet_transformers
from slidefree.models import BitStainerImageProcessor
from slidefree.models.stainer.image_processing_bit_stainer import NOTEBOOK_RECIPE
from slidefree.outputs import staged_folder
from slidefree.progress import note
from slidefree.provenance import make_record


def convert(
    checkpoint: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    mpp: float | None = None,
    heads: int | None = None,
    preprocessing: str = "notebooks",
) -> Path:
    """Make a model folder from a generator of the BIT paper's authors or from a timm ViT.

    Args:
        checkpoint: A weights file, or the run folder or timm folder that holds it.
        mpp: The pixel size it was trained at, in µm. By default the authors' 0.1625, or 0.5 for a ViT.
        heads: The number of attention heads, where no config.json gives it.
        preprocessing: What a generator was trained with: the authors' "notebooks" or their "paper".
    """
    check_positive(mpp=mpp, heads=heads)
    check_choice("preprocessing", preprocessing, ("notebooks", "paper"))
    given = Path(checkpoint)
    path = (convert_stainer.generator_in(given) or convert_timm.weights_in(given)) if given.is_dir() else given
    if path is None or not path.is_file():
        raise InputError(f"{given}: no weights found. Give net_gen_ab.pth, a timm ViT's file, or the folder of either.")
    weights, inputs = read_weights(path), [path]
    if convert_stainer.MARKER in weights:
        files = convert_stainer.RunFiles.around(path)
        model = convert_stainer.convert_stainer(files, weights, mpp=mpp or AUTHORS_VOXEL[0], heads=heads)
        processor = BitStainerImageProcessor(**NOTEBOOK_RECIPE if preprocessing == "notebooks" else {})
        inputs = files.paths()
        fusion = f"{model.config.fusion}, weight {model.fusion_weight:.3g}" if model.fusion_weight else "none"
        note(f"{path}: a stainer at {model.config.mpp} µm; style fusion: {fusion}; preprocessing: {preprocessing}.")
    elif convert_timm.MARKER in weights:
        model, processor = convert_timm.convert_timm(path, weights, heads=heads)
        model.config.tile_mpp = mpp or model.config.tile_mpp
        note(f"{path}: a ViT with {model.config.num_attention_heads} heads; input mean {processor.image_mean}.")
    else:
        raise InputError(
            f"{path}: is neither a BIT generator nor a timm ViT. Its first tensor is {next(iter(weights))}."
        )
    record = make_record("convert", inputs=inputs, model_sha256=model_sha256(model, processor), mpp=mpp, heads=heads)
    with staged_folder(Path(out), record) as folder, quiet_transformers():
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    return Path(out)
