"""A translation step beside a plain eager fp32 one with the authors' twelve generator passes. Uses a GPU if any."""

import copy
import tempfile
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor
from torch.overrides import TorchFunctionMode

import slidefree
from benchmarks.common import baseline, parser, report, timed
from slidefree.hub.convert_stainer import rename
from slidefree.inference.loading import default_device
from slidefree.provenance import make_record
from slidefree.training.loop import start_run
from slidefree.training.recipe import load_recipe
from slidefree.training.stainer.crops import Crops
from slidefree.training.stainer.domains import Domain
from slidefree.training.stainer.networks import Networks
from slidefree.training.stainer.recipes import RECIPES
from slidefree.training.stainer.translation import Translation

# The authors' own content loss, so that both sides compute the same.
CHANGES = {"content_target": "real", "content_weight": 0.5, "batch_size": 1, "fusion": 1, "log_every": 1}


class Taps(TorchFunctionMode):
    """Takes the features and the style out of the oracle's pass, as the authors' hooks do."""

    def __init__(self, plain: ModuleType, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.output = weights[plain.VIT + "trans_output.weight"]
        self.activations: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is F.leaky_relu and len(self.activations) < 7:
            self.activations.append(result)
        elif function is F.linear and args[1] is self.output:
            self.features = [*self.activations[2::2], result.mT]
        elif function is F.linear and args[0].shape[:-1] == (1,) and not hasattr(self, "style"):
            self.style = args[0]
        return result


def plain_step(plain: ModuleType, nets: dict[str, dict[str, Tensor]], critics: Any, queues: Any, batch: Any) -> float:
    """Returns the generators' loss."""

    def generate(name: str, x: Tensor, prototype: Tensor | None = None) -> tuple[Tensor, Taps]:
        with Taps(plain, nets[name]) as taps, x.device:
            return plain.generate(nets[name], x, prototype=prototype), taps

    def score(domain: str, x: Tensor, queue: Tensor) -> Tensor:
        critic = critics[domain]
        return critic.head(critic.norm(torch.cat([critic.body(x), queue])))[: len(x)]

    def done(loss: Tensor) -> float:
        loss.backward()
        return loss.item()

    weights = [w.requires_grad_() for net in nets.values() for w in net.values()]
    optimizers, total, fakes, style = (
        [torch.optim.Adam(p, 5e-5) for p in (weights, critics.parameters())],
        0.0,
        {},
        None,
    )
    critics.requires_grad_(False)
    for home, away in ("ba", "ab"):
        real, prototype = batch[home], None if style is None else style[0]
        fake, first = generate(home + away, real, prototype)
        back, second = generate(away + home, fake)
        loss = (score(away, fake, queues[away, "fake"]) - 1).square().mean() + 10 * F.l1_loss(back, real)
        if style is not None:
            loss += sum((f(second.style) - f(style)) ** 2 for f in (torch.mean, lambda s: s.std(correction=0)))
        total, fakes[away], style = total + done(loss), fake.detach(), first.style.detach()
        again, first = generate(home + away, real, prototype)
        pairs = zip(first.features, generate(away + home, again)[1].features, strict=True)
        chosen = [(a.detach(), b, torch.randperm(a.shape[1])[:8]) for a, b in pairs]
        total += done(sum(F.l1_loss(b[:, c], a[:, c]) for a, b, c in chosen) / 8)
        total += done(5 * F.l1_loss(generate(away + home, real)[0], real))
        with torch.no_grad():  # Their debug picture.
            generate(home + away, real)
    optimizers[0].step()
    critics.requires_grad_(True)
    for domain, fake in fakes.items():
        mixed, queue = (
            fake.lerp(batch[domain], 0.5).requires_grad_(),
            queues[domain, "fake"].lerp(queues[domain, "real"], 0.5),
        )
        done(0.01 * torch.autograd.grad(score(domain, mixed, queue).mean(), mixed, create_graph=True)[0].square().sum())
        done((score(domain, batch[domain], queues[domain, "real"]) - 1).square().mean() / 2)
        done(score(domain, fake, queues[domain, "fake"]).square().mean() / 2)
    optimizers[1].step()
    return total


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tile-size", type=int, default=512)
    arguments.add_argument("--repeats", type=int, default=1, help="the last is reported; give 3 on a GPU")
    options = arguments.parse_args()
    plain, device, size = baseline(options.shared, "plain_stainer"), default_device(), options.tile_size
    recipe = load_recipe("paper", RECIPES, CHANGES | {"tile_size": size, "steps": (0, 1)})
    processor, rng = slidefree.BitStainerImageProcessor(), np.random.default_rng(0)
    pictures = (ndimage.gaussian_filter(rng.random((size, size, count)), (1, 1, 0)) for count in (1, 3))
    domains = [Domain.of([slidefree.open_image(picture, axes="YXC")]) for picture in pictures]
    crops = Crops(*domains, processor, size, recipe, [], np.ones(3))
    with tempfile.TemporaryDirectory() as folder:
        for repeat in range(options.repeats):
            stage = Translation(Networks(recipe, None, processor, cycles=True, tile_size=size, mpp=0.25), crops)
            nets = {name: plain.random_weights(seed=seed) for seed, name in enumerate(("ab", "ba"))}
            for name, weights in nets.items():
                stage.networks.generators[name].load_state_dict(
                    {rename(k): v for k, v in weights.items()}, strict=False
                )
            queues = {}
            for domain, kind in ((d, k) for d in "ab" for k in ("real", "fake")):
                memory = stage.memory(domain, kind)
                memory.push(torch.randn_like(memory.items))
                queues[domain, kind] = memory.held.to(device, copy=True)
            critics = copy.deepcopy(stage.networks.discriminators).to(device, memory_format=torch.contiguous_format)
            batch = {name: x.contiguous().to(device) for name, x in stage.batch(0, 0, 1).items()}
            before = stage.before_step
            stage.before_step = lambda step, before=before: (torch.manual_seed(0), before(step))[1]
            with start_run(Path(folder, str(repeat)), recipe) as run:
                run.train(stage, make_record("benchmark"), lambda _: {})
                ours = run.log.last("")
            del stage
            torch.manual_seed(0)
            nets = {name: {k: v.to(device) for k, v in weights.items()} for name, weights in nets.items()}
            reference, loss = timed(partial(plain_step, plain, nets, critics, queues, batch))
    report("plain step, twelve passes", reference, reference, f"loss {loss:.5f}")
    report("slidefree", ours["seconds"], reference, f"loss {ours['generator/loss']:.5f}")


if __name__ == "__main__":
    main()
