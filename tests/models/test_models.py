import inspect

import pytest
import torch
import yaml
from helpers import ROOT
from torch import nn

from gradbound import models
from gradbound.errors import ModelError, SettingError
from gradbound.models.parts import ACTIVATIONS
from gradbound.models.spec import ModelSpec
from gradbound.targets import locate

USUAL_SIZES = {
    "resnet18": 11_173_962,
    "preact_resnet18": 11_171_146,
    "googlenet": 6_166_250,
    "vgg11": 9_231_114,
    "vgg13": 9_416_010,
    "vgg16": 14_728_266,
    "vgg19": 20_040_522,
    "densenet121": 6_956_298,
    "mobilenet": 3_217_226,
    "efficientnet_b0": 3_599_686,
}
FILES = (ROOT / "conf/model").glob("*.yaml")
NAMES = sorted({path.stem for path in FILES} - {"custom", "zero_shot_cifar10"})


def spec(name, **changes):
    values = yaml.safe_load((ROOT / f"conf/model/{name}.yaml").read_text())
    return ModelSpec.from_mapping(values | {k: v for k, v in changes.items() if k in values})


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(("name", "usual"), USUAL_SIZES.items())
def test_usual_sizes(name, usual):
    with torch.device("meta"):
        found = size(spec(name).build((3, 32, 32), 10))
    assert found == (pytest.approx(usual, rel=0.001) if name == "efficientnet_b0" else usual)


# These would download their weights. test_backbone.py gives them a folder.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"pretrained", "zero_shot"}))
@pytest.mark.parametrize(("shape", "classes"), [((3, 32, 32), 100), ((1, 28, 28), 10)])
def test_every_model_runs_forwards_and_backwards(name, shape, classes):
    model, x = spec(name, width=4).build(shape, classes), torch.rand(4, *shape, requires_grad=True)
    logits = model(x)
    logits.square().sum().backward()
    assert logits.shape == (4, classes)
    assert x.grad.isfinite().all()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_depths_agree_in_size(shape):
    for build, depths, budget in ((models.mlp, range(2, 6), 3e5), (models.cnn, range(1, 6), 1e5)):
        sizes = [size(build(shape, 10, depth)) for depth in depths]
        assert max(sizes) / min(sizes) < 1.05
        assert sizes == pytest.approx([budget] * len(sizes), rel=0.05)


def test_structure_follows_appendix_d():
    assert size(models.mlp((1, 28, 28), 10, depth=1)) == 7850
    kinds = [type(layer) for layer in models.cnn((3, 32, 32), 10, depth=2)]
    head = [nn.Flatten, nn.Linear, nn.ReLU, nn.Linear]
    assert kinds == [nn.Conv2d, nn.ReLU, nn.MaxPool2d] * 2 + head
    with pytest.raises(ModelError, match="needs images"):
        models.cnn((20,), 10)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("resnet18")])
def test_resnet_variants_lack_what_their_names_say(name):
    model = spec(name, width=4).build((3, 32, 32), 10)
    assert any(isinstance(m, nn.BatchNorm2d) for m in model.modules()) == (
        name in ("resnet18", "resnet18_noskip")
    )
    first_block = model[3].eval()
    nn.init.zeros_(first_block.body[0].weight)
    x = torch.rand(1, 4, 8, 8)
    assert torch.equal(first_block(x), x * ("noskip" not in name))


@pytest.mark.parametrize("name", NAMES)
def test_conf_and_the_signature_give_the_same_defaults(name):
    values = yaml.safe_load((ROOT / f"conf/model/{name}.yaml").read_text())
    parameters = inspect.signature(locate(values.pop("_target_"), "model")).parameters
    defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty}
    # A variant departs from its function's defaults in just what its name says.
    defaults |= {"layers": int(name[3:])} if name.startswith("vgg") else {}
    defaults |= {"skip": False} if "noskip" in name else {}
    defaults |= {"batchnorm": False} if "nobn" in name else {}
    # One function builds both, and each offers the settings that leave its name true.
    if name == "narrow_resnet":
        defaults |= {"width": 16, "blocks": 1, "stride": 2}
        assert (defaults.pop("skip"), defaults.pop("batchnorm")) == (True, True)
    elif "blocks" in defaults:
        assert (defaults.pop("blocks"), defaults.pop("stride")) == (2, 1)
    assert values == {"name": name} | {
        key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()
    }


@pytest.mark.parametrize("name", ["mlp", "cnn"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_replaces_every_relu_and_nothing_else(name, activation):
    usual = spec(name, width=2).build((1, 8, 8), 3)
    found = spec(name, width=2, activation=activation).build((1, 8, 8), 3)
    kinds = [type(layer).__name__.lower() for layer in usual]
    expected = [activation.replace("_", "") if kind == "relu" else kind for kind in kinds]
    assert [type(layer).__name__.lower() for layer in found] == expected


def test_only_another_activation_than_relu_enters_the_key():
    assert spec("mlp").keyed() == {
        "_target_": "gradbound.models.mlp",
        "depth": 3,
        "parameters": 300_000,
    }
    assert spec("mlp", activation="gelu").keyed()["activation"] == "gelu"
    with pytest.raises(SettingError, match=r"model.activation='GELU' is not allowed.*gelu"):
        spec("mlp", activation="GELU")


def test_oversized_models_are_refused_before_any_memory_is_taken():
    for key in ("width", "parameters"):
        with pytest.raises(SettingError, match=f"model.{key}=.* from 1 to"):
            spec("mlp", **{key: 1e12})
    with pytest.raises(ModelError, match="the limit is 2,000,000,000"):
        spec("mlp", width=1_000_000).build((10**6,), 10)


def test_the_size_check_draws_no_random_number():
    found = spec("mlp", width=11).build((7,), 3)
    torch.manual_seed(0)
    torch.testing.assert_close(found.state_dict(), models.mlp((7,), 3, width=11).state_dict())


def test_a_mirrored_convnet_averages_its_predictions_but_trains_on_single_images():
    plain, both = (
        models.convnet((3, 16, 20), 4, [5], 3, pooled=True, mirror=m) for m in (False, True)
    )
    for theirs, own in zip(plain.parameters(), both.parameters(), strict=True):
        own.data = theirs.data
    x = torch.rand(3, 3, 16, 20)
    torch.testing.assert_close(plain(x), plain[-1](plain[:3](x).amax((2, 3))))
    torch.testing.assert_close(both.train()(x), plain(x))
    torch.testing.assert_close(both.eval()(x), (plain(x) + plain(x.flip(3))) / 2)


def test_fixups_initialisation():
    """The rules of Zhang et al. 2019, for eight branches of two layers."""
    model, x = models.fixup_resnet18((3, 32, 32), 10, width=32), torch.rand(2, 3, 32, 32)
    blocks, hidden = model[3:11], model[:3](x)
    assert not model(x).any()
    assert blocks[0](hidden).equal(hidden)
    for block in blocks:
        first, last = block.body[0].weight.detach(), block.body[-1].weight
        assert first.std() == pytest.approx((2 / (9 * len(first)) / 8) ** 0.5, rel=0.05)
        assert not last.any()
    plain = models.resnet18((3, 32, 32), 10, width=32, batchnorm=False)
    assert size(model) == size(plain) + 8 * 5 + 2


@pytest.mark.parametrize(
    ("build", "hidden"), [(models.mlp, 2), (models.cnn, 1), (models.resnet18, 1)]
)
def test_dropout_precedes_the_later_dense_layers_and_acts_only_in_training(build, hidden):
    nets, x = [], torch.randn(4, 1, 32, 32)
    for dropout in (0.0, 0.5):
        torch.manual_seed(0)
        nets.append(build((1, 32, 32), 3, width=8, dropout=dropout).eval())
    assert [layer.p for layer in nets[1] if hasattr(layer, "p")] == [0.5] * hidden
    assert torch.equal(nets[0](x), nets[1](x)) and not torch.equal(nets[0](x), nets[1].train()(x))


@pytest.mark.parametrize(("blocks", "stride", "layers", "side"), [(1, 2, 10, 2), (2, 1, 18, 4)])
def test_a_resnets_depth_and_last_side(blocks, stride, layers, side):
    model = models.resnet18((3, 32, 32), 10, width=4, blocks=blocks, stride=stride)
    convolutions = [m for m in model.modules() if getattr(m, "kernel_size", 0) == (3, 3)]
    assert len(convolutions) + 1 == layers
    assert model[:-3](torch.zeros(2, 3, 32, 32)).shape == (2, 32, side, side)
