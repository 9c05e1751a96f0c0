"""What the training commands share."""

from pathlib import Path

from slidefree.outputs import check_folder, check_not_input, check_replaceable

MODEL_FILES = "config.json", "model.safetensors", "preprocessor_config.json", "training.safetensors"


def check_run_folder(folder: Path, data: Path, init: str | None) -> None:
    check_not_input(folder, [data, *([Path(init)] if init else [])])
    check_folder(folder, MODEL_FILES)
    check_replaceable(folder / "log.jsonl", ours=(folder / "checkpoints").is_dir())
