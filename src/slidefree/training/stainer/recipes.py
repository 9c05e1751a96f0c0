"""How to train a stainer."""

from dataclasses import dataclass, fields, replace
from typing import Any

from slidefree.errors import InputError, check_choice, check_positive, check_share
from slidefree.training.recipe import LoopSettings

STAGES = "pretrain", "translate"
NETWORKS = "auto", "uvcgan2", "compact", "cyclegan", "stable", "cyclediffusion"


@dataclass(frozen=True, kw_only=True)
class StainerRecipe(LoopSettings):
    """The defaults are the paper's or, where it is silent, its code's. What is ours says so."""

    init: str | None = None  # A stainer to start from. It brings its sizes and preprocessing, and skips pretraining.
    distill: bool = False  # Ours: `init` is a teacher, and a new network learns its stain.
    teacher_megapixels: float = 32.0  # That the teacher stains.
    subset: str | None = None  # Of a dataset that has several.
    channels: str | None = None  # Of the phase volumes, if they have several.
    network: str = "uvcgan2"  # Our auto is the start's, or else compact where there are pairs.
    width: int = 48  # Of the generator's first level. All other networks scale with it.
    layers: int = 12  # Of its transformer.
    unit_gain: bool = False  # Ours: He's start for the convolutions. From the paper's, a narrow net passes no signal.
    tile_size: int = 512  # Lowered to fit the dataset's tiles.
    finest_mpp: float = 0.0  # Ours: finer data is shrunk to this pixel size.
    background: str = "subtract"  # Or divide, none, or our auto: none where empty places are dark.
    all_flips: bool = False  # Ours. The paper only mirrors the H&E.
    context: tuple[float, ...] = ()  # Ours: the network also sees the slices so many µm above and below.
    volume_style: bool = False  # Ours: `stain` gives all of a volume's tiles their mean style.
    tile_overlap: float = 0.1  # In `stain`.

    # Pairs, which are all ours.
    phantoms: int = 0  # Volumes grown from the H&E, where the stacks' contrast flips through focus.
    guidance_share: float = 0.0  # Of the last pairs, from fluorescence, if there are phantoms too. 0 ignores it.
    rim_weight: float = 4.5  # Narrows the nuclei that phantoms teach. Fluorescence does so too, and halves it.
    blank_share: float = 0.0  # Of the pairs: noise, to be stained as glass.
    flat_share: float = 0.05  # Of the pairs, shown without their neighbours.
    pair_stage_share: float = 0.8  # Of all steps, which fluorescence alone takes before the cycles start.
    pair_step_factor: int = 1  # With phantoms there are so many times the `steps`, as these cost far less than cycles.
    pair_batch_size: int = 12
    pair_lr: float = 2e-4
    guidance_weight: float = 300.0

    steps: tuple[int, int] = (37_500, 255_000)  # Of the two stages: 50 and 170 epochs of 3,000 tiles.
    batch_size: tuple[int, int] = (4, 2)  # Of each domain, per process.
    pretrain_lr: float = 3.9e-5
    mask_size: int = 32
    mask_share: float = 0.4

    lr: float = 5e-5
    discriminator_lr: float = 1e-4
    betas: tuple[float, float] = (0.5, 0.99)
    weight_decay: float = 0.0
    decay_share: float = 0.0  # Of the steps, at the end, over which the rates fall to zero.
    average_momentum: float = 0.9999
    use_average: bool = False  # Whether the averaged weights are the result.

    cycle_weight: float = 10.0
    identity_weight: float = 5.0  # The paper's 0.5, times the cycle's.
    content_weight: float = 1.0  # The authors' code has 0.5.
    content_channels: int = 8
    content_target: str = "translated"  # Whose features get no gradient. The authors' code has real.
    style_weight: float = 1.0
    penalty_weight: float = 0.01
    fusion: tuple[float, float] = (1.0, 0.5)  # Its weight at the start, and ours at the end. The code keeps 1.
    prototype_momentum: float = 0.99  # Ours. With 1 it is the plain mean of all steps, as in the code.
    polarity_weight: float = 0.0  # Ours: what stands out in the input is to be dark. In phase images it fades out.
    sampling_steps: int = 1000  # CycleDiffusion's.

    validation_features: str = "dinov2"  # As in `evaluate realism`. Only inception gives KID proper.
    validation_tiles: int = 256
    diameter: float = 8.0  # Of a nucleus in µm, for the validation's Dice.
    validate_every: int = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("network", self.network, NETWORKS)
        check_choice("background", self.background, ("auto", "subtract", "divide", "none"))
        check_choice("content-target", self.content_target, ("translated", "real"))
        positive = (
            "pretrain_lr",
            "lr",
            "discriminator_lr",
            "mask_size",
            "content_channels",
            "diameter",
            "pair_lr",
            "pair_batch_size",
            "pair_step_factor",
            "teacher_megapixels",
        )
        check_positive(**{name: getattr(self, name) for name in positive})
        check_positive(steps=sum(self.steps), batch_size=min(self.batch_size), layers=self.layers)
        for name in (field.name for field in fields(self) if field.name.endswith(("_share", "_momentum"))):
            check_share(name.replace("_", "-"), getattr(self, name))
        check_share("fusion", max(self.fusion))
        if self.width % 3 or not self.width or self.tile_size < 32 or self.validation_tiles < 2 or max(self.betas) >= 1:
            raise InputError(
                "Give a --width that 3 divides, a --tile-size from 32, --validation-tiles from 2 and --betas below 1."
            )
        if self.tile_overlap > 0.75 or 0 in self.context:
            raise InputError("Give a --tile-overlap of at most 0.75, and distances above 0 for --context.")
        if not 2 <= self.sampling_steps <= 1000:
            raise InputError(f"--sampling-steps is {self.sampling_steps}; give 2 to 1000.")

    @property
    def scale(self) -> int:
        """The first width of the discriminators and of the baselines: 64 at the paper's size."""
        return self.width * 4 // 3


# What we add to the paper's method, switched off.
_PUBLISHED: dict[str, Any] = {
    name: getattr(StainerRecipe, name)
    for name in ("network", "context", "volume_style", "tile_overlap", "phantoms", "guidance_share", "blank_share")
}
_PLAIN: dict[str, Any] = {"content_weight": 0.0, "style_weight": 0.0, "fusion": (0.0, 0.0)}
_UNGUARDED: dict[str, Any] = _PLAIN | {"penalty_weight": 0.0, "betas": (0.5, 0.999)}
# The rows of the paper's table, by what each changes in a recipe.
METHODS: dict[str, dict[str, Any]] = {
    # Its weights of 10 and 5 are for images from -1 to 1, and ours run from 0.
    "cyclegan": _UNGUARDED
    | {"network": "cyclegan", "lr": 2e-4, "discriminator_lr": 2e-4, "decay_share": 0.5}
    | {"cycle_weight": 20.0, "identity_weight": 10.0},
    "stable": _UNGUARDED
    | {"network": "stable", "lr": 3e-4, "discriminator_lr": 3e-4, "weight_decay": 0.01}
    | {"cycle_weight": 5.0, "identity_weight": 0.0, "content_weight": 10.0},
    "cyclediffusion": _PLAIN | {"network": "cyclediffusion", "betas": (0.9, 0.999), "use_average": True},
    "uvcgan2": _PLAIN,
    "uvcgan2-style": {"content_weight": 0.0},
    "full": {},
}


def as_method(recipe: StainerRecipe, method: str) -> StainerRecipe:
    """A baseline, at the size and length of `recipe`."""
    changed = replace(recipe, **_PUBLISHED | METHODS[method])
    if changed.network == "uvcgan2":
        return changed
    tile_size = recipe.tile_size if method == "cyclegan" else min(recipe.tile_size, 256)
    return replace(changed, steps=(0, recipe.steps[1]), tile_size=tile_size)


_PAPER = StainerRecipe()
_FINETUNE = replace(
    _PAPER,
    tile_size=256,
    background="auto",
    all_flips=True,
    steps=(1000, 12_000),
    pretrain_lr=2e-4,
    lr=1e-4,
    discriminator_lr=2e-4,
    decay_share=0.5,
    average_momentum=0.995,
    use_average=True,
    polarity_weight=4.0,
    validate_every=1000,
    context=(1.0, 2.0, 4.0, 8.0),
    volume_style=True,
    tile_overlap=0.25,
    phantoms=256,
    guidance_share=0.3,
    blank_share=0.07,
)
_QUICK = replace(
    _FINETUNE,
    network="auto",
    width=12,
    phantoms=64,
    pair_step_factor=4,
    pair_lr=3e-3,
    unit_gain=True,
    layers=1,
    tile_size=64,
    finest_mpp=0.5,
    steps=(100, 3000),
    batch_size=(4, 4),
    pretrain_lr=1e-3,
    mask_size=4,
    lr=5e-4,
    discriminator_lr=5e-4,
    average_momentum=0.98,
    sampling_steps=10,
    validation_tiles=64,
    checkpoint_every=100,
    validate_every=500,
)
_DISTILL = replace(
    _QUICK,
    distill=True,
    network="compact",
    width=6,
    steps=(0, 12_000),
    pair_step_factor=1,
    validate_every=2000,
    checkpoint_every=500,
)
RECIPES = {"paper": _PAPER, "finetune": _FINETUNE, "quick": _QUICK, "distill": _DISTILL}
RECIPES["quick-paper"] = as_method(_QUICK, "full")
for _method in list(METHODS)[:-1]:
    RECIPES |= {_method: as_method(_PAPER, _method), f"quick-{_method}": as_method(_QUICK, _method)}
