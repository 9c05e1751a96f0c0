"""Generators saved by the code of the BIT paper's authors, which builds on UVCGANv2."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from slidefree.errors import InputError, reading
from slidefree.hub.checkpoints import Weights, read_checkpoint
from slidefree.models import BitStainerConfig, BitStainerModel

MARKER = "net.layer_input.0.weight"
STYLE_MODEL, FULL_MODEL = "uvcgan2_3D_stylefusion", "uvcgan2_3D_emb_sub_style_content"

# The one design that our generator implements. Other values leave the same tensors, and would go unnoticed.
DESIGN = {
    "n_ext": 1,
    "activ": "gelu",
    "norm": "layer",
    "activ_output": "sigmoid",
    "modnet_activ": "leakyrelu",
    "modnet_norm": None,
    "modnet_downsample": "conv",
    "modnet_upsample": "upsample-conv",
    "modnet_rezero": False,
    **dict.fromkeys(("modnet_demod", "rezero", "style_rezero", "style_bias"), True),
}

# Applied in order, once `net.modnet.` and its nested `inner_module.`s have become the level's number.
RENAMES = [
    (r"^net\.layer_input\.0", "stem"),
    (r"^net\.layer_output", "head"),
    (r"^(\d+)\.conv\.block\.block\.1", r"encoder.\1.conv1"),
    (r"^(\d+)\.conv\.block\.block\.4", r"encoder.\1.conv2"),
    (r"^(\d+)\.conv\.downsample", r"encoder.\1.down"),
    (r"^(\d+)\.deconv\.upsample\.1", r"decoder.\1.up"),
    (r"^(\d+)\.deconv\.block\.(?:conv|style)_block(\d)", r"decoder.\1.conv\2"),
    (r"^\d+\.trans_input\.embed\.projector", "bottleneck.position"),
    (r"^\d+\.trans_input\.output", "bottleneck.embed"),
    (r"^\d+\.trans_output", "bottleneck.output"),
    (r"^\d+\.extra_tokens", "bottleneck.style_token"),
    (r"^\d+\.encoder\.encoder", "bottleneck.blocks"),
    (r"atten\.in_proj_", "qkv."),
    (r"atten\.out_proj", "projection"),
    (r"ffn\.net\.0", "fc1"),
    (r"ffn\.net\.2", "fc2"),
    (r"affine_mod", "affine"),
    (r"re_alpha", "gate"),
]


@dataclass(frozen=True)
class RunFiles:
    """A generator's file, and the files of its run that say how to use it."""

    generator: Path
    config: Path | None
    style: Path | None
    epoch: int | None  # None for the files that a finished run leaves at its top level.

    @classmethod
    def around(cls, generator: Path) -> "RunFiles":
        numbered = re.match(r"(\d+)_", generator.name)
        folders = [
            generator.parent,
            *[generator.resolve().parents[1]] * (generator.resolve().parent.name == "checkpoints"),
        ]
        config = next((folder / "config.json" for folder in folders if (folder / "config.json").is_file()), None)
        style = generator.with_name(f"{numbered[0] if numbered else ''}style_fusion_state.pth")
        return cls(generator, config, style if style.is_file() else None, int(numbered[1]) if numbered else None)

    def paths(self) -> list[Path]:
        return [path for path in (self.generator, self.config, self.style) if path is not None]


def generator_in(run: Path) -> Path | None:
    """A run folder's raw BIT-to-H&E generator: the final one, or else that of the last saved epoch."""
    saved = sorted([*run.glob("[0-9]*_net_gen_ab.pth"), *run.glob("checkpoints/[0-9]*_net_gen_ab.pth")])
    return next((file for file in (run / "net_gen_ab.pth", *reversed(saved)) if file.is_file()), None)


def rename(key: str) -> str:
    key = re.sub(r"^net\.modnet\.((?:inner_module\.)*)", lambda found: f"{found[1].count('.')}.", key)
    for pattern, replacement in RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def fusion_weight(run: dict[str, Any], epoch: int | None) -> float:
    """How far the authors' evaluation scripts pull the style towards the prototype, at that epoch."""
    if run.get("model") not in (STYLE_MODEL, FULL_MODEL):
        return 0.0
    arguments, last = run.get("model_args") or {}, run["epochs"] - 1
    decay = (1 + math.cos(math.pi * min(last if epoch is None else epoch, last) / last)) / 2 if last else 1.0
    strength = float(arguments.get("lambda_style_fusion", 1.0)) * decay
    if arguments.get("style_fusion_inject") == "add":
        return strength
    # In AdaIN mode their code only compares the strength with zero, or ignores it.
    return float(run["model"] == STYLE_MODEL or strength > 0)


def _read_run(files: RunFiles, heads: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's settings, and the fields of our configuration that the weights do not show."""
    if files.config is None:
        if files.style is not None:
            raise InputError(
                f"{files.generator}: its run's config.json tells how its style was fused. Put it beside the file."
            )
        return {}, {"num_attention_heads": heads}
    with reading(files.config):
        run = json.loads(files.config.read_bytes())
        design, (_, height, width) = run["generator"]["model_args"], run["data"]["datasets"][0]["shape"]
        found: dict[str, Any] = {"generator.model": (run["generator"]["model"], "vit-modnet")}
        found |= {name: (design.get(name, value), value) for name, value in DESIGN.items()}
        for name, (value, supported) in found.items():
            if value != supported:
                raise InputError(f"{files.config}: {name} is {value!r}. Only runs with {supported!r} can be converted.")
        if height != width:
            raise InputError(f"{files.config}: its tiles are {height} x {width}. Only square tiles can be converted.")
        fusion = (run.get("model_args") or {}).get("style_fusion_inject", "adain")
        return run, {"num_attention_heads": heads or design["n_heads"], "tile_size": height, "fusion": fusion}


def convert_stainer(files: RunFiles, weights: Weights, *, mpp: float, heads: int | None) -> BitStainerModel:
    if re.search(r"gen_ba\b", files.generator.stem):
        raise InputError(f"{files.generator}: turns H&E into BIT. Give the net_gen_ab file, which stains.")
    run, fields = _read_run(files, heads)
    state = {rename(key): value for key, value in weights.items() if not key.endswith(("x_const", "y_const"))}
    with reading(files.generator):
        size = state["bottleneck.style_token"].shape[-1]
        config = BitStainerConfig(
            widths=[len(state[key]) for key in sorted(state) if re.fullmatch(r"encoder\.\d\.down\.bias", key)],
            num_hidden_layers=sum(key.endswith("qkv.bias") for key in state),
            hidden_size=size,
            intermediate_size=len(state["bottleneck.blocks.0.fc1.bias"]),
            position_size=len(state["bottleneck.position.bias"]),
            mpp=mpp,
            **fields | {"num_attention_heads": fields["num_attention_heads"] or _usual_heads(files, size)},
        )
        prototype = read_checkpoint(files.style).get("style_token_ba") if files.style else None
        state["style_prototype"] = torch.zeros(size) if prototype is None else prototype.float().reshape(size)
        state["fusion_weight"] = torch.tensor(0.0 if prototype is None else fusion_weight(run, files.epoch))
        with torch.device("meta"):
            model = BitStainerModel(config)
        model.load_state_dict(state, assign=True)
    return model.eval()


def _usual_heads(files: RunFiles, size: int) -> int:
    paper = BitStainerConfig()
    if size != paper.hidden_size:
        raise InputError(
            f"{files.generator}: the weights do not show the number of attention heads. "
            "Put the run's config.json beside the file, or give --heads."
        )
    return int(paper.num_attention_heads)
