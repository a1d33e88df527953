import pytest
import torch
import yaml
from helpers import ROOT
from torch import nn

from gradbound import models
from gradbound.errors import ModelError
from gradbound.models.spec import ModelSpec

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
NAMES = sorted({path.stem for path in (ROOT / "conf/model").glob("*.yaml")} - {"custom"})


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


@pytest.mark.parametrize("name", NAMES)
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
    assert any(isinstance(m, nn.BatchNorm2d) for m in model.modules()) == ("nobn" not in name)
    first_block = model[3].eval()
    nn.init.zeros_(first_block.body[0].weight)
    x = torch.rand(1, 4, 8, 8)
    assert torch.equal(first_block(x), x * ("noskip" not in name))
