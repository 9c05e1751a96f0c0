import pytest

import slidefree


@pytest.fixture(scope="session")
def tiles(tmp_path_factory, simulated):
    """Pairs from one simulated slide for training and from another for validation."""
    folder, slides = tmp_path_factory.mktemp("tiles"), simulated / "slides"
    rows = [
        f"{slides}/he/{name}.ome.tif,{slides}/sim/{name}.ome.tif,{split}"
        for name, split in (("C002a", "train"), ("C001a", "val"))
    ]
    (folder / "pairs.csv").write_text("\n".join(["he,sim,split", *rows]))
    return slidefree.dataset_pairs(folder / "pairs.csv", out=folder / "out", tile_size=32, tile_mpp=1, aligned=True)


@pytest.fixture(scope="session")
def tiny(encoder):
    """Changes that make any recipe take a second."""
    sizes = {
        "image_size": 32,
        "local_size": 16,
        "local_crops": 2,
        "head_size": 16,
        "num_prototypes": 32,
        "decoder_width": 16,
    }
    loop = {"steps": 3, "batch_size": 4, "checkpoint_every": 1, "log_every": 1, "precision": "fp32"}
    return {"recipe": "paper", "init": str(encoder), "peak_lr": 1e-3, "teacher_momentum": 0.8, **sizes, **loop}


@pytest.fixture(scope="session")
def volumes(tmp_path_factory, simulated):
    """Small overlapping tiles, with the true nuclei in place of fluorescence."""
    parts = {
        "volumes": "volumes/bit",
        "he": "volumes/he",
        "fluorescence": "truth/nuclei",
        "splits": "volumes/splits.csv",
    }
    given = {name: simulated / part for name, part in parts.items()}
    return slidefree.dataset_histobit3d(out=tmp_path_factory.mktemp("volumes"), tile_size=40, **given)


@pytest.fixture(scope="session")
def tiny_stain():
    sizes = {"width": 3, "layers": 1, "tile_size": 32, "mask_size": 8, "sampling_steps": 2, "validation_tiles": 4}
    loop = {"steps": 3, "batch_size": 2, "checkpoint_every": 1, "log_every": 1, "precision": "fp32"}
    return sizes | loop | {"validation_features": "none"}
