"""What is done with the stored files, both when they are made and in every later release."""

import tempfile

import numpy as np

import slidefree
from slidefree.inference.features import read_features
from tests.support import he_scene, texture

EACH_STEP = {"checkpoint_every": 1, "log_every": 1, "precision": "fp32"}
RUNS = {
    "train_simpler": {
        "data": "pairs",
        "out": "simpler-run",
        "init": "encoder",
        "recipe": "paper",
        "steps": (0, 0, 2, 0),
    }
    | {"image_size": 32, "local_size": 16, "local_crops": 1, "head_size": 8, "num_prototypes": 8, "decoder_width": 8}
    | {"batch_size": 2, "projection_size": 8}
    | EACH_STEP,
    "train_stainer": {"data": "volumes", "out": "stainer-run", "init": "stainers/bit", "recipe": "paper"}
    | {"width": 3, "steps": (0, 2), "tile_size": 32, "validation_features": "none", "validation_tiles": 2}
    | EACH_STEP,
}


def outputs(folder):
    volume, exact = np.uint16(999 * texture((2, 24, 24))), {"precision": "fp32"}
    found = {
        f"stain by {model.name}": slidefree.stain(volume, model=model, z_step=1, **exact)
        for model in (folder / "stainers").iterdir()
    }
    found["embedding"] = slidefree.embed(
        he_scene((96, 96)), model=folder / "encoder", mpp=1, tile_size=64, **exact
    ).features
    found |= {name: getattr(read_features(folder / "0.h5"), name) for name in ("features", "coords")}
    with tempfile.TemporaryDirectory() as out:
        (row,) = slidefree.mil_predict(folder / "0.h5", model=folder / "classifier", out=out, heatmaps=False)
    found["probabilities"] = [row["p_a"], row["p_b"]]
    for name, columns in {"pairs": ("he", "sim", "x"), "volumes": ("image", "mpp")}.items():
        rows = slidefree.TileDataset(folder / name)
        found |= {f"{name} {column}": [np.sum(row[column]) for row in rows] for column in columns}
    return found
