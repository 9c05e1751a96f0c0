"""Each loss against its formula, and which weights it reaches."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from slidefree.models.stainer import STAINERS, CycleDiffusionConfig, CycleGanConfig
from slidefree.models.stainer.modeling_stable import DySample
from slidefree.training.recipe import load_recipe
from slidefree.training.stainer import losses
from slidefree.training.stainer.discriminators import Discriminator, Memory
from slidefree.training.stainer.recipes import RECIPES
from slidefree.training.stainer.setup import Setup


@pytest.fixture
def make_stage(volumes, tiny_stain):
    def make(recipe="paper", **changes):
        stage = Setup(volumes, load_recipe(recipe, RECIPES, tiny_stain | changes)).objective("translate")
        with torch.no_grad():
            for name, parameter in stage.networks.generators.named_parameters():
                if name.endswith("gate"):
                    parameter.fill_(0.5)
                elif parameter.ndim > 1:
                    parameter.normal_(0, 1.4 / parameter[0].numel() ** 0.5)
        stage.networks.discriminators.eval()  # Holds the spectral norm's estimate still.
        stage.before_step(0)
        return stage, stage.batch(0, 0, 1)

    return make


def generator_terms(stage, batch):
    parts = [part(stage.phases[0].module, batch) for part in stage.phases[0].parts]
    return {name: term for part in parts for name, term in part.items()} | {"loss": sum(part["loss"] for part in parts)}


def test_the_generators_loss_is_the_papers_from_six_passes(make_stage):
    stage, batch = make_stage(content_channels=1000)
    nets, a, b, calls = stage.networks, batch["a"], batch["b"], []
    ab, ba = (copy.deepcopy(net) for net in nets.generators.values())
    for name, net in nets.generators.items():
        net.register_forward_pre_hook(
            lambda _, x, k, name=name: calls.append((name, x[0], k["fuse_style"])), with_kwargs=True
        )

    total = generator_terms(stage, batch)["loss"]

    def features(net, x):
        return [net(x, output_hidden_states=True).hidden_states[k] for k in (0, 1, 2, 4)]

    ab.style_prototype.copy_(ba(b).style.mean(0).detach())
    fake_b, fake_a = ab(a).images, ba(b).images
    expected = sum(
        (nets.discriminators[d](x, nets.memories[d].fake.held)[0] - 1).square().mean()
        for d, x in (("a", fake_a), ("b", fake_b))
    )
    expected += 10 * (F.l1_loss(ba(fake_b).images, a) + F.l1_loss(ab(fake_a, fuse_style=False).images, b))
    expected += 5 * (F.l1_loss(ba(a).images, a) + F.l1_loss(ab(b, fuse_style=False).images, b))
    expected += sum(map(F.l1_loss, features(ab, a) + features(ba, b), features(ba, fake_b) + features(ab, fake_a))) / 4
    fake, real = (ba(x).style.detach().numpy() for x in (fake_b, b))
    expected += np.mean((fake.mean(1) - real.mean(1)) ** 2 + (fake.std(1) - real.std(1)) ** 2)
    assert total.item() == pytest.approx(expected.item(), rel=1e-5) and len(calls) == 6
    assert [(name, torch.equal(x, a)) for name, x, fused in calls if fused] == [
        ("ab", True)
    ]  # Only real phase is fused.


@pytest.mark.parametrize(
    ("recipe", "changes", "term", "reached"),
    [
        ("paper", {}, "content_a", "ab.stem ab.encoder ab.bottleneck"),
        ("paper", {}, "content_b", "ba.stem ba.encoder ba.bottleneck"),
        ("paper", {"content_target": "real"}, "content_a", "ab ba.stem ba.encoder ba.bottleneck"),
        ("paper", {}, "style", "ab ba.stem ba.encoder ba.bottleneck"),
        ("paper", {}, "adversarial_b", "ab"),
        ("paper", {}, "identity_a", "ba"),
        ("paper", {}, "cycle_b", "ab ba"),
        ("quick", {}, "polarity", "ab"),
        ("stable", {}, "content_a", "ab ba.encoder"),
        ("stable", {}, "content_b", "ba.encoder"),
    ],
)
def test_which_weights_each_loss_reaches(make_stage, recipe, changes, term, reached):
    stage, batch = make_stage(recipe, **changes)

    generator_terms(stage, batch)[term].backward()

    weights = {name: p for name, p in stage.networks.named_parameters() if name.startswith(("generators", "discrim"))}
    parts = {".".join(name.split(".")[1:3]) for name in weights if name.startswith("generators")}
    moved = {".".join(name.split(".")[1:3]) for name, p in weights.items() if p.grad is not None and p.grad.any()}
    assert moved == {part for part in parts if part.startswith(tuple(reached.split()))}


def test_the_discriminators_loss_and_queues_are_the_authors(make_stage):
    stage, batch = make_stage()
    generator_terms(stage, batch)
    stage.discriminate(batch)
    queues = {
        (d, kind): getattr(stage.networks.memories[d], kind).held.clone() for d in "ab" for kind in ("real", "fake")
    }
    rng, expected = copy.deepcopy(stage.rng), 0

    total = stage.phases[1].parts[0](stage.phases[1].module, batch)["loss"]

    for d, net in stage.networks.discriminators.items():

        def score(x, queue, net=net):  # The whole queue goes through the head.
            return net.head(net.norm(torch.cat([net.body(x), queue])))[: len(x)]

        real, fake, r = batch[d], batch[f"fake_{d}"], rng.random()
        mixed = (r * real + (1 - r) * fake).requires_grad_()
        score(mixed, r * queues[d, "real"] + (1 - r) * queues[d, "fake"]).mean((1, 2, 3)).sum().backward()
        expected += 0.01 * mixed.grad.square().sum() / len(real)
        expected += (
            (score(real, queues[d, "real"]) - 1).square().mean() + score(fake, queues[d, "fake"]).square().mean()
        ) / 2
        torch.testing.assert_close(
            stage.networks.memories[d].real.held, torch.cat([queues[d, "real"], net.body(real)])[-3:]
        )
    assert total.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("momentum", "weights"), [(0.9, [0.81, 0.09, 0.1]), (1, [1 / 3] * 3)])
def test_the_prototype_averages_real_styles_and_its_weight_follows_a_cosine(make_stage, momentum, weights):
    stage, _ = make_stage(prototype_momentum=momentum, steps=(0, 3))
    ab, ba = stage.networks.generators.values()
    styles, fusions = [], []
    for step in range(3):
        stage.before_step(step)
        generator_terms(stage, batch := stage.batch(step, 0, 1))
        styles.append(ba(batch["b"]).style.mean(0).detach())
        fusions.append(ab.fusion_weight.item())

    torch.testing.assert_close(ab.style_prototype, torch.tensor(weights) @ torch.stack(styles))
    assert fusions == [1, 0.75, 0.5] and not ba.fusion_weight


@pytest.mark.parametrize("flattened", [True, False])
def test_polarity_is_one_minus_a_correlation(flattened):
    inputs, stain = torch.rand(2, 3, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    x = inputs[:, 0].numpy()
    around = ndimage.generic_filter(x, np.nanmean, (1, 3, 3), mode="constant", cval=np.nan)
    maps = np.abs(x - around) if flattened else np.tanh(x / x.mean()), -stain.mean(1).numpy()

    expected = 1 - np.corrcoef(*(each.reshape(3, 2, 4, 2, 4).mean((2, 4)).ravel() for each in maps))[0, 1]
    assert losses.polarity_loss(inputs, stain, flattened=flattened).item() == pytest.approx(expected, abs=1e-5)


def test_masking_blanks_whole_cells_in_all_channels():
    torch.manual_seed(0)

    cells = losses.masked(torch.ones(200, 3, 16, 16), 4, 0.4).view(200, 3, 4, 4, 4, 4).mean((1, 3, 5))

    assert set(cells.unique().tolist()) == {0, 1} and cells.mean().item() == pytest.approx(0.6, abs=0.03)


def test_the_pool_gives_back_an_older_sample_half_the_time():
    pool, rng = Memory(50, 1), np.random.default_rng(0)

    given = np.array([pool.swap(torch.tensor([[float(i)]]), rng).item() for i in range(850)])

    assert (given[:50] == np.arange(50)).all() and (given <= np.arange(850)).all()
    assert np.mean(given[50:] < np.arange(50, 850)) == pytest.approx(0.5, abs=0.06)


def test_the_networks_have_their_published_sizes():
    with torch.device("meta"):
        critic, generator = Discriminator("cyclegan", 64), STAINERS[CycleGanConfig](CycleGanConfig())
    ours = Discriminator("uvcgan2", 64)

    def count(*modules):
        return sum(p.numel() for module in modules for p in module.parameters())

    assert (count(ours.body), count(ours.norm, ours.head)) == (2_756_544, 2_365_441)
    assert (count(generator), count(critic)) == (11_378_179, 2_764_737)


def test_dysample_without_offsets_is_bilinear():
    layer, x = DySample(8).requires_grad_(False), torch.rand(2, 8, 5, 7)
    layer.offsets.weight.zero_(), layer.offsets.bias.zero_()

    torch.testing.assert_close(layer(x), F.interpolate(x, scale_factor=2, mode="bilinear"))


def test_cyclediffusion_retraces_an_image_within_one_domain():
    torch.manual_seed(0)
    config = CycleDiffusionConfig(widths=(8, 8), sampling_steps=10, refinement=0.0)
    model, x = STAINERS[CycleDiffusionConfig](config).eval().requires_grad_(False), torch.rand(2, 3, 8, 8)
    apart = model(x).images

    model.target.load_state_dict(model.source.state_dict())

    assert (model(x).images - x).abs().max() < 0.04 < 0.2 < (apart - x).abs().max()  # The last level's noise is 0.01.
