"""A certificate for a head on a frozen ResNet18, against the same with features cached by hand."""

import statistics

import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader

import gradbound
from benchmark import usual
from benchmark.compare import seconds
from gradbound.data.sources import open_source
from gradbound.pipeline.resolve import default_data_dir

EXAMPLES = 10_000


def frozen_backbone(device: str, rounds: int) -> dict[str, object]:
    """Both read CIFAR-10 through a Dataset. The backbone's weights do not change the time."""
    split = open_source("cifar10", {}, default_data_dir()).split("train").take(slice(EXAMPLES))
    images, backbone = usual.Images(split), torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    backbone.eval().requires_grad_(False).to(device)
    head = nn.Linear(512, 10).to(device)

    def ours() -> None:
        gradbound.certify(nn.Sequential(backbone, head), images, independent="0")

    def by_hand() -> None:
        with torch.no_grad():
            batches = [(backbone(x.to(device)), y) for x, y in DataLoader(images, usual.BATCH_SIZE)]
        gradbound.certify(head, tuple(map(torch.cat, zip(*batches, strict=True))))

    gradbound.certify(head, (torch.randn(50, 512), torch.arange(50) % 10), epochs=1, draws=50)
    times = [(seconds(ours, device), seconds(by_hand, device)) for _ in range(rounds)]
    whole, cached = map(statistics.median, zip(*times, strict=True))
    return {
        "work": "frozen backbone",
        "seconds": f"{whole:.1f}",
        "with features cached by hand": f"{cached:.1f}",
        "ratio": f"{statistics.median(a / b for a, b in times):.2f}×",
    }
