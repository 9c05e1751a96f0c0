"""What leaves with a model or a dataset. It is rebuilt in a scratch folder, so that nothing else can ride along."""

import os
import random
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from slidefree.data.tiles import dataset_record
from slidefree.errors import InputError, reading, require
from slidefree.hub.cards import CARD, CURVES, ModelFacts, model_card
from slidefree.inference import loading
from slidefree.models import SimplerModel
from slidefree.outputs import MANIFEST, write_json

ID_COLUMNS = {"slide": "slide", "source": "slide", "patient": "patient"}
CARD_KINDS = {loading.ENCODER: "simpler", loading.STAINER: "stainer", loading.CLASSIFIER: "classifier"}
CHECK = """
import sys
sys.modules["slidefree"] = None
import torch, transformers
folder, own_code = sys.argv[1], sys.argv[2] == "True"
model, report = transformers.AutoModel.from_pretrained(folder, trust_remote_code=own_code, output_loading_info=True)
assert not report["missing_keys"], f"its weights lack {sorted(report['missing_keys'])[0]}"
assert all(value.isfinite().all() for value in model.state_dict().values()), "its weights are not finite"
if model.main_input_name == "pixel_values":
    transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=True)
"""


def copy_model(folder: Path, staged: Path) -> str:
    """A model's own files, saved anew with this slidefree's code and never the folder's. Returns its kind."""
    with reading(folder / "config.json"):
        config = PreTrainedConfig.get_config_dict(folder)[0]
    kind = loading.KINDS.get(config.get("model_type", ""), loading.ENCODER)
    model = loading.load_model(folder, kind)
    if kind == loading.ENCODER and config.get("model_type") != "dinov2":
        raise InputError(
            f"{folder}: holds a {config.get('model_type')} model, not one of slidefree's. Use `hf upload`."
        )
    with loading.quiet_transformers():
        if kind == loading.ENCODER:
            loading.load_encoder_processor(model).save_pretrained(staged)
            headed = config.get("architectures") == ["Dinov2ForImageClassification"]
            model = (transformers.AutoModelForImageClassification if headed else SimplerModel).from_pretrained(folder)
            model.config.auto_map = {}
        elif kind == loading.STAINER:
            loading.load_stainer_processor(model).save_pretrained(staged)
        model.save_pretrained(staged)
    for name in (loading.COMPANION, CARD, CURVES):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, staged / name)
    if not (staged / CARD).exists():
        remark = "These weights were trained outside slidefree's commands, which know neither their data nor licence."
        facts = ModelFacts(kind=CARD_KINDS[kind], remark=remark, origin={"license": "unknown"})
        (staged / CARD).write_text(model_card(facts), "utf-8")
    return kind


def stage_model(folder: Path, staged: Path) -> None:
    """Copy a model, and load the copy as a stranger would."""
    kind = copy_model(folder, staged)
    offline = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(staged.parent / "modules")}
    command = [sys.executable, "-c", CHECK, str(staged), str(kind != loading.ENCODER)]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"{folder}: does not load in a fresh process ({cause}). Train or save it again.")


def _tables(folder: Path) -> list[str]:
    return [name for name in dataset_record(folder)["files"] if name.endswith(".parquet")]


def new_ids(folder: Path, known: Mapping[tuple[str, str], str]) -> dict[tuple[str, str], str]:
    """A random name for each slide and patient that has none yet. A hash of a short id could be guessed back."""
    parquet, ids = require("pyarrow.parquet", package="pyarrow", purpose="Publishing a dataset"), dict(known)
    for name in _tables(folder):
        with reading(folder / name):
            file = parquet.ParquetFile(folder / name)
            columns = file.read([column for column in file.schema_arrow.names if column in ID_COLUMNS]).to_pydict()
        for key in {(ID_COLUMNS[column], value) for column, values in columns.items() for value in values if value}:
            ids.setdefault(key, f"{key[0]}-{random.SystemRandom().getrandbits(48):012x}")
    return ids


def stage_dataset(folder: Path, staged: Path, ids: Mapping[tuple[str, str], str] | None) -> None:
    """With `ids`, every slide and patient is renamed."""
    arrow, parquet = (require(name, package="pyarrow", purpose="Publishing") for name in ("pyarrow", "pyarrow.parquet"))

    def renamed(table: Any) -> Any:
        for column, kind in ID_COLUMNS.items():
            if ids is not None and column in table.column_names:
                values = arrow.array(
                    [value and ids[kind, value] for value in table[column].to_pylist()], arrow.string()
                )
                table = table.set_column(table.column_names.index(column), column, values)
        return table

    for name in _tables(folder):
        (staged / name).parent.mkdir(exist_ok=True)
        with reading(folder / name):
            file = parquet.ParquetFile(folder / name)
            with parquet.ParquetWriter(staged / name, file.schema_arrow, compression="zstd") as writer:
                for group in range(file.num_row_groups):
                    writer.write_table(renamed(file.read_row_group(group)))
    with reading(folder / CARD):
        shutil.copyfile(folder / CARD, staged / CARD)
    write_json(staged / MANIFEST, dataset_record(folder) | {"files": [CARD, *_tables(folder)]})
