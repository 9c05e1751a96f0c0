"""Embedding on the way, for commands that take slides in place of features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from slidefree.analysis.cohort import Cohort, load_cohort
from slidefree.errors import BatchError, InputError
from slidefree.inference.encoder import Encoder
from slidefree.inference.features import FeatureKind
from slidefree.inference.loading import ENCODER, ModelSource, load_model
from slidefree.workflows.batch import name_inputs
from slidefree.workflows.embed import embed


def encoder_of(kind: FeatureKind, given: ModelSource | None, owner: object, flag: str = "--encoder") -> PreTrainedModel:
    """The encoder that made `owner`'s features: the one given, or else the one of that name, if its weights agree."""
    if kind.encoder_sha256 is None:
        raise InputError(
            f"{owner}: rests on another program's features. Make the new ones with it too, and give those."
        )
    # A folder's name has no slash, and must not be looked up on the Hub, where it would be a stranger's model.
    if given is None and "/" not in kind.encoder and not Path(kind.encoder).is_dir():
        raise InputError(f"{owner}: needs the encoder called {kind.encoder}. Give its folder with {flag}.")
    model = load_model(kind.encoder if given is None else given, ENCODER)
    if Encoder(model).identity != kind.encoder_sha256:
        raise InputError(f"{model.name_or_path}: is not the encoder of {owner}, which takes {kind}. Check {flag}.")
    return model


def embedded_cohort(
    slides: Sequence[Path], model: ModelSource, folder: Path, options: dict[str, Any], more: Sequence[Path] = ()
) -> Cohort:
    """These slides' features, kept in `folder` for the next run, with `more` files. A bad slide counts as failed."""
    names, failures = name_inputs(slides, expand_folders=options.get("z") is None), {}
    try:
        embed(list(slides), model=model, out=folder, **options)
    except BatchError as error:
        if len(failures := error.failures) == len(names):
            raise
    cohort = load_cohort([*(folder / f"{name}.h5" for name in names if name not in failures), *more])
    cohort.left_out |= {folder / f"{name}.h5": ("failed", reason) for name, reason in failures.items()}
    return cohort
