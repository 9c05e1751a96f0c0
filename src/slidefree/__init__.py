"""Pathology on fresh, unsectioned tissue. Every command of `slidefree` is a function here.

The functions load on first use, so that importing the package does not wait for torch.
`import slidefree.models` registers the stainer with transformers' Auto classes.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "errors": ("InputError", "BatchError", "TrainingError"),
    "imaging": ("Image", "open_image"),
    "models": (
        "AttentionMilConfig",
        "AttentionMilModel",
        "SimplerConfig",
        "SimplerForPreTraining",
        "SimplerModel",
        "SimplerImageProcessor",
        "BitStainerConfig",
        "BitStainerModel",
        "BitStainerImageProcessor",
    ),
    **{
        f"workflows.{name}": (name,)
        for name in (
            "inspect",
            "embed",
            "stain",
            "convert",
            "register",
            "simulate",
            "demo",
            "cluster",
            "search",
            "umap",
            "view",
            "publish",
            "train_nuclei",
            "train_simpler",
            "train_stainer",
            "ablate_simpler",
            "ablate_stainer",
        )
    },
    "workflows.fluorescence": ("reconstruct", "deconvolve", "colorize"),
    "workflows.dataset": ("dataset_pairs", "dataset_histobit3d"),
    "workflows.evaluate": ("evaluate_alignment",),
    "workflows.mil": ("mil_train", "mil_predict"),
    "workflows.compare": ("mil_compare",),
    "inference.live": ("LiveStainer",),
    "analysis.search": ("TileIndex",),
    "workflows.nuclei": ("nuclei", "evaluate_nuclei"),
    "workflows.realism": ("evaluate_realism",),
    "metrics.modules": ("metric_path",),
    "data.tiles": ("TileDataset",),
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'slidefree' has no attribute {name!r}")
    return getattr(importlib.import_module(f"slidefree.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
