"""How to train SIMPLER."""

from dataclasses import dataclass, replace

from slidefree.errors import InputError, check_positive, check_share
from slidefree.models.simpler.augmentation_simpler import Augmentation
from slidefree.training.recipe import LoopSettings

STAGES = 1, 2, 3, 4
PerStage = tuple[float, float, float, float]


@dataclass(frozen=True, kw_only=True)
class SimplerRecipe(LoopSettings, Augmentation):
    """Only what is marked so is the paper's. It leaves the rest open, and there we follow DINO and DINOv2."""

    init: str | None = None  # A DINOv2-type model to start from. None is a random ViT-L/16, the paper's size.
    lora_rank: int = 0  # 0 trains every weight.
    frozen_share: float = 0.0  # Of the blocks, from the input on, that stay as they start.
    kept_share: float = 0.0  # Of the features. On H&E they are held to the start's, and only the others are aligned.
    layout_side: int = 0  # Ours: some aligned features describe a grid of so many regions a side.
    image_size: int = 224  # Of the global crops, and of the finished encoder's input.
    channel_map: tuple[float, ...] = ()  # Three rows of N weights, row by row. Needed for more than three channels.
    gamma: float = 1.0  # Of slide-free intensities, in training and ever after.
    shift_tiles: bool = False  # Cut tiles anywhere between their neighbours, which stretches a small dataset.

    steps: tuple[int, int, int, int] = (100_000,) * 4  # Ours; the paper gives two days a stage. 0 skips a stage.
    batch_size: int = 24  # Pairs per process. The paper's.
    slide_group: int = 0  # From stage 3, contrast only within groups of so many pairs from one slide.
    peak_lr: PerStage = (1e-4,) * 4  # The paper's, with AdamW.
    final_lr: float = 1e-6
    head_lr_scale: float = 1.0
    warmup: float = 0.1  # Share of each stage.
    weight_decay: tuple[float, float] = (0.04, 0.4)  # From the first step of the curriculum to its last.
    beta2: float = 0.999  # AdamW's.
    clip_norm: float = 3.0
    drop_path: float = 0.3

    dino_weight: PerStage = (1.0,) * 4  # The paper tunes these four and does not give them.
    domain_weight: float = 0.1
    contrastive_weight: float = 1.0
    reconstruction_weight: float = 1.0
    patch_weight: float = 0.0  # Ours: Eq. 3 on the patch tokens too, which teaches far more per tile.
    layout_weight: float = 8.0  # Ours, with `layout_side`: Eq. 3 on the regions' features.
    focus_weight: float = 1.0  # Ours, with `layout_side`: each region's attention stays on it.
    slide_weight: float = 3.0  # Ours, with `slide_group`: against what tells slides and modalities apart.
    keep_weight: float = 12.0  # Ours, with `kept_share`.
    transfer_weight: float = 1.0  # Ours, with `kept_share`: slide-free tiles learn what the start sees in H&E.

    num_prototypes: int = 65_536
    head_size: int = 2048
    student_temperature: float = 0.1
    teacher_temperature: tuple[float, float] = (0.04, 0.07)  # Over the first 30% of stage 1.
    teacher_momentum: tuple[float, float] = (0.996, 1.0)  # Over each stage.
    centre_momentum: float = 0.9
    projection_size: int = 128  # With 0 there is no head, and the final embedding itself is aligned.
    contrastive_temperature: float = 0.1
    decoder_width: int = 512

    def __post_init__(self) -> None:
        super().__post_init__()
        positive = ["image_size", "local_size", "batch_size", "clip_norm", "num_prototypes"]
        positive += ["student_temperature", "contrastive_temperature", "gamma"]
        check_positive(
            **{name: getattr(self, name) for name in positive}, teacher_temperature=min(self.teacher_temperature)
        )
        check_positive(peak_lr=min(self.peak_lr))
        check_positive(steps=sum(self.steps), global_area=min(self.global_area), local_area=min(self.local_area))
        for name in ("warmup", "drop_path", "centre_momentum", "jitter", "beta2", "frozen_share", "kept_share"):
            check_share(name.replace("_", "-"), getattr(self, name))
        for name in ("teacher_momentum", "global_area", "local_area", "style_window"):
            check_share(name.replace("_", "-"), max(getattr(self, name)))
        if (self.frozen_share or self.kept_share) and self.init is None:
            raise InputError("--frozen-share and --kept-share preserve a pretrained model. Give one with --init.")
        if max(self.frozen_share, self.kept_share) > 0.9:
            raise InputError("--frozen-share and --kept-share must leave something to train. Give 0.9 or less.")
        if self.sim_only and any(self.steps[1:]):
            raise InputError("--sim-only trains stage 1 alone, as the others need H&E. Give --steps N,0,0,0.")
        if self.decoder_width.bit_count() != 1 or min(self.decoder_width, self.head_size) < 4:
            raise InputError("--decoder-width must be a power of two, and it and --head-size at least 4.")

    @property
    def group_size(self) -> int:
        """`slide_group`, lowered until it divides the batch."""
        return max((n for n in range(2, self.slide_group + 1) if self.batch_size % n == 0), default=0)


_PAPER = SimplerRecipe()
RECIPES = {
    "paper": _PAPER,
    "finetune": replace(
        _PAPER,
        init="owkin/phikon-v2",
        frozen_share=0.25,
        kept_share=0.5,
        gamma=0.5,
        shift_tiles=True,
        slide_group=12,
        steps=(200, 200, 3000, 600),
        peak_lr=(2e-6, 2e-6, 3e-5, 5e-6),
        dino_weight=(1.0, 1.0, 0.05, 0.05),
        projection_size=0,
        head_lr_scale=10.0,
        weight_decay=(0.04, 0.04),
        drop_path=0.1,
        patch_weight=1.0,
        transfer_weight=12.0,
        num_prototypes=4096,
        teacher_temperature=(0.04, 0.04),
        teacher_momentum=(0.99, 1.0),
        checkpoint_every=400,
        validate_every=400,
    ),
    "quick": replace(
        _PAPER,
        init="facebook/dinov2-small",
        frozen_share=0.1,
        kept_share=0.5,
        layout_side=4,
        image_size=84,
        gamma=0.5,
        shift_tiles=True,
        global_area=(0.85, 1.0),
        local_crops=0,
        local_size=42,
        style_window=(0.0, 0.0),
        jitter=0.8,
        blur_sigma=0.0,
        noise=0.01,
        steps=(5, 5, 380, 20),
        # A few steps of DINO at the full rate, through a head that is still random, wreck a pretrained encoder.
        peak_lr=(2e-6, 2e-6, 6e-5, 5e-6),
        batch_size=16,
        slide_group=8,
        head_lr_scale=10.0,
        warmup=0.05,
        beta2=0.95,
        weight_decay=(0.04, 0.04),
        drop_path=0.0,
        dino_weight=(1.0, 1.0, 0.05, 0.05),
        num_prototypes=1024,
        head_size=512,
        teacher_temperature=(0.04, 0.04),
        teacher_momentum=(0.9, 0.97),
        projection_size=0,
        contrastive_temperature=0.15,
        patch_weight=2.0,
        transfer_weight=3.0,
        centre_momentum=0.5,
        decoder_width=64,
        checkpoint_every=50,
        validate_every=200,
    ),
}
# Finding a tile's partner needs little detail, and telling tumour from its mimics needs the nuclei and little else.
RECIPES["quick-classify"] = replace(
    RECIPES["quick"],
    frozen_share=0.25,
    image_size=140,
    layout_side=0,
    global_area=(0.95, 1.0),
    jitter=0.6,
    steps=(5, 5, 900, 10),
    peak_lr=(2e-6, 2e-6, 1e-4, 5e-6),
    batch_size=4,
    slide_group=0,
    dino_weight=(1.0, 1.0, 0.01, 0.01),
    domain_weight=0.01,
    contrastive_weight=0.1,
    patch_weight=0.0,
    keep_weight=2.0,
    transfer_weight=12.0,
    checkpoint_every=100,
    validate_every=450,
)
