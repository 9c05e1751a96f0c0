"""The objectives with no discriminator: masked pretraining, and CycleDiffusion's noise prediction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.transforms import v2

from slidefree.models.stainer.modeling_cyclediffusion import noise_schedule
from slidefree.training.loop import Figures, Phase
from slidefree.training.schedules import cosine
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.losses import masked
from slidefree.training.stainer.networks import Group, Networks
from slidefree.training.stainer.stage import Batch, StainerStage

COSINE_SHARE = 0.1  # The authors run 50 epochs of a cosine that spans 500.


class Pretraining(StainerStage):
    """One generator learns to fill in both domains."""

    def __init__(self, networks: Networks, crops: Crops) -> None:
        super().__init__(networks, crops, "pretrain")
        self.generator = networks.generators["ab"]
        optimizer = torch.optim.AdamW(self.generator.parameters(), betas=(0.9, 0.99), weight_decay=0.05, fused=True)
        self.phases = [Phase("train", Group({"ab": self.generator}), optimizer, [self.losses])]
        self.augment = v2.Compose(
            [v2.RandomRotation(10), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2, 0.2)]
        )

    def before_step(self, step: int) -> Figures:
        lr = self.phases[0].optimizer.param_groups[0]["lr"] = cosine(
            self.recipe.pretrain_lr, 0, COSINE_SHARE * step / self.steps
        )
        return {"stage": 1, "lr": lr}

    def losses(self, group: nn.Module, batch: Batch) -> dict[str, Tensor]:
        images = torch.stack([self.augment(image) for domain in "ab" for image in self.on_device(batch, domain)])

        def work() -> dict[str, Tensor]:
            filled = self.run(self.generator, masked(images, self.recipe.mask_size, self.recipe.mask_share)).images
            return {"loss": 2 * F.l1_loss(filled, images)}  # The sum of the two domains' means.

        return dict(group(work))

    def after_step(self, step: int, figures: Figures) -> None:
        """Nothing is averaged."""


class NoisePrediction(StainerStage):
    def __init__(self, networks: Networks, crops: Crops) -> None:
        super().__init__(networks, crops, "translate")
        self.schedule = noise_schedule()
        self.phases = [
            Phase("train", networks.generators, self.adam(networks.generators, self.recipe.lr), [self.losses], 1.0)
        ]

    def losses(self, group: nn.Module, batch: Batch) -> dict[str, Tensor]:
        model: Any = self.networks.generators["ab"]

        def work() -> dict[str, Tensor]:
            terms = {}
            for domain, network in (("a", model.source), ("b", model.target)):
                clean = 2 * self.on_device(batch, domain) - 1
                noise, levels = (
                    torch.randn_like(clean),
                    torch.randint(len(self.schedule), (len(clean),)).to(clean.device),
                )
                guess = self.run(network, self.schedule.add_noise(clean, noise, levels), timestep=levels).sample
                terms[f"noise_{domain}"] = F.mse_loss(guess.float(), noise)
            return terms | {"loss": terms["noise_a"] + terms["noise_b"]}

        return dict(group(work))
