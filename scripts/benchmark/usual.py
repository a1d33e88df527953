"""The usual script: DataLoader and ToTensor, batch 128, float32, autograd, a draw at a time."""

import math
from collections.abc import Iterable, Iterator

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import ToTensor

from gradbound.data.split import Split

Batches = Iterable[tuple[Tensor, Tensor]]
BATCH_SIZE = 128


class Images(Dataset[tuple[Tensor, int]]):
    """As torchvision's MNIST and CIFAR10 classes work: bytes in memory, one PIL image an item."""

    def __init__(self, split: Split) -> None:
        self.pixels, self.labels = split.x.transpose(0, 2, 3, 1).squeeze().copy(), split.y.tolist()
        self.transform = ToTensor()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def loader(split: Split, shuffle: bool) -> Batches:
    return DataLoader(Images(split), BATCH_SIZE, shuffle)


class Resident:
    """The same batches from float tensors that stay on the device."""

    def __init__(self, split: Split, shuffle: bool, device: str) -> None:
        self.x, self.y = (
            torch.tensor(split.floats(), device=device),
            torch.tensor(split.y, device=device),
        )
        self.order = torch.randperm if shuffle else torch.arange

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in self.order(len(self.y), device=self.y.device).split(BATCH_SIZE):
            yield self.x[rows], self.y[rows]


def train_epoch(model: nn.Module, batches: Batches, device: str) -> float:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    model.train()
    total = 0.0
    for x, y in batches:
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimiser.step()
        total += loss.item()
    return total


def probe_draw(
    model: nn.Module, batches: Batches, variance: float, device: str
) -> tuple[float, float]:
    """The sums of the loss and of the squared gradient norm at one draw from the prior."""
    model.eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=math.sqrt(variance))
    total_loss = total_square = 0.0
    for x, y in batches:
        x = x.to(device).requires_grad_()
        loss = functional.cross_entropy(model(x), y.to(device), reduction="sum")
        (gradient,) = torch.autograd.grad(loss, x)
        total_loss += loss.item()
        total_square += gradient.square().sum().item()
    return total_loss, total_square
