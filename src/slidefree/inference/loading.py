"""Models from a folder, the Hub or memory. Weights load as tensors only, and no remote code runs unasked."""

import copy
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from slidefree.errors import InputError
from slidefree.models import STAINERS, AttentionMilConfig, BitStainerImageProcessor, SimplerImageProcessor
from slidefree.parallel import map_ahead

type ModelSource = str | os.PathLike[str] | PreTrainedModel
ENCODER, STAINER, CLASSIFIER = "an image encoder", "a stainer", "a slide classifier"
KINDS = {config.model_type: STAINER for config in STAINERS} | {AttentionMilConfig.model_type: CLASSIFIER}
COMPANION = "training.safetensors"  # In a model folder: what only further training needs.


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Without its bars and loading reports, whose findings we check ourselves."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def _loading(source: object) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # The Hub client, safetensors and transformers share no exception type.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{source}: cannot be loaded as a model ({cause}). Give a model folder or "
            "a Hub name that you can reach. `slidefree convert` makes a folder from a checkpoint."
        ) from error


def load_model(source: ModelSource, kind: str, *, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model in float32 and evaluation mode, on the default device. A model passed in is left as it is."""
    if isinstance(source, torch.nn.Module):
        model: Any = source
        _check_kind(model.name_or_path or "the model", model.config.model_type, kind)
        if model.training or model.dtype != torch.float32 or model.device.type != default_device().type:
            model = copy.deepcopy(model).float().eval().to(default_device())
        return model
    name = os.fspath(source)
    if Path(name).is_file():
        raise InputError(f"{name}: is a file, not a model folder. `slidefree convert` makes one from a checkpoint.")
    with _loading(name):
        config, _ = PreTrainedConfig.get_config_dict(name)
        model_type = config.get("model_type", "")
        _check_kind(name, model_type, kind)
        if config.get("format_version", 1) > 1:
            raise InputError(f"{name}: was saved by a newer slidefree. Upgrade slidefree to use it.")
        if "auto_map" in config and model_type not in transformers.CONFIG_MAPPING and not trust_remote_code:
            raise InputError(f"{name}: needs to run its own code. If you trust it, add --trust-remote-code.")
        model, report = AutoModel.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    # A classifier's checkpoint lacks the pooler, and then its class token serves.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    if missing:
        raise InputError(f"{name}: its weights lack {len(missing)} tensors, such as {missing[0]}. Save it again.")
    if report["missing_keys"]:
        model.pooler = None
    return model.to(default_device())


def _check_kind(name: str, model_type: str, wanted: str) -> None:
    if model_type and KINDS.get(model_type, ENCODER) != wanted:
        raise InputError(f"{name}: is a {model_type} model, and this command needs {wanted}. Check --model.")


def _processor_settings(model: PreTrainedModel) -> dict[str, Any] | None:
    """What the model's folder says about preprocessing, or None if it has no such file."""
    if not model.name_or_path:
        return None
    with _loading(model.name_or_path):
        file = transformers.utils.cached_file(
            model.name_or_path, "preprocessor_config.json", _raise_exceptions_for_missing_entries=False
        )
        return None if file is None else dict(json.loads(Path(file).read_bytes()))


def load_stainer_processor(model: PreTrainedModel) -> BitStainerImageProcessor:
    with _loading(model.name_or_path):
        return BitStainerImageProcessor(**_processor_settings(model) or {})


def load_encoder_processor(model: PreTrainedModel) -> SimplerImageProcessor:
    """Our processor, with the input size and normalisation that this encoder was trained with."""
    if timm := getattr(model.config, "pretrained_cfg", None):
        return SimplerImageProcessor(timm["input_size"][-1], timm["mean"], timm["std"])
    settings = _processor_settings(model)
    if settings is None:
        return SimplerImageProcessor(getattr(getattr(model.config, "vision_config", model.config), "image_size", 224))
    if settings.get("do_normalize") is False:
        settings |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    with _loading(model.name_or_path):
        return SimplerImageProcessor(**settings)


def tensor_digests(model: torch.nn.Module) -> list[bytes]:
    def digest(tensor: torch.Tensor) -> bytes:
        return hashlib.sha256(tensor.detach().cpu().contiguous().numpy().data).digest()

    return list(map_ahead(digest, model.state_dict().values()))


def weights_sha256(digests: list[bytes], settings: bytes = b"") -> str:
    """Unlike `model_sha256`, it outlasts an upgrade, which renames and reorders tensors and adds settings."""
    return hashlib.sha256(b"".join(sorted(digests)) + settings).hexdigest()


def model_sha256(model: PreTrainedModel, processor: Any = None, digests: list[bytes] | None = None) -> str:
    """A digest of all that decides a model's output: weights, configuration and preprocessing."""
    incidental = ("_name_or_path", "transformers_version", "architectures", "auto_map", "dtype")
    parts = filter(None, (model.config, processor))
    settings = [{k: v for k, v in part.to_dict().items() if k not in incidental} for part in parts]
    weights = b"".join(digests or tensor_digests(model))
    return hashlib.sha256(weights + json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()
