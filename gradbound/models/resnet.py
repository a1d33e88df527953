"""ResNet18 for 32×32 images, its ablations (appendix C.1), and its pre-activation form."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from gradbound.models.parts import image_shape, padding, pooled_classifier


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


class Projection(nn.Conv2d):
    """A 1×1 convolution of stride 2, done by subsampling first.

    oneDNN's own corrupts memory in the backward pass on narrow channels-last inputs (torch 2.14).
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, :, ::2, ::2])


def _norm(channels: int, batchnorm: bool) -> nn.Module:
    return nn.BatchNorm2d(channels) if batchnorm else nn.Identity()


def block_sizes(width: int, blocks: int = 2) -> Iterator[tuple[int, int, int]]:
    """Yield the input channels, output channels and stride of the four stages' blocks."""
    for stage in range(4):
        outputs = width << stage
        yield (outputs // 2, outputs, 2) if stage else (outputs, outputs, 1)
        yield from [(outputs, outputs, 1)] * (blocks - 1)


class Block(nn.Module):
    """torchvision's BasicBlock cannot drop its skip connection."""

    def __init__(self, inputs: int, outputs: int, stride: int, skip: bool, batchnorm: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv3x3(inputs, outputs, stride=stride),
            _norm(outputs, batchnorm),
            nn.ReLU(inplace=True),
            conv3x3(outputs, outputs),
            _norm(outputs, batchnorm),
        )
        self.shortcut: nn.Module | None = nn.Identity() if skip else None
        if skip and stride > 1:
            self.shortcut = nn.Sequential(Projection(inputs, outputs), _norm(outputs, batchnorm))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        if self.shortcut is not None:
            y += self.shortcut(x)
        return y.relu_()


class PreActBlock(nn.Module):
    """A residual block with BatchNorm and ReLU before each convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True))
        self.body = nn.Sequential(
            conv3x3(inputs, outputs, stride=stride),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            conv3x3(outputs, outputs),
        )
        self.projection = Projection(inputs, outputs) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activate(x)
        return self.body(activated) + (x if self.projection is None else self.projection(activated))


def resnet18(
    input_shape: Sequence[int],
    num_classes: int,
    width: int = 64,
    skip: bool = True,
    batchnorm: bool = True,
    dropout: float = 0.0,
    blocks: int = 2,
    stride: int = 1,
) -> nn.Sequential:
    """`width` is the first stage's channel count. `skip` and `batchnorm` switch those parts off.

    Each stage has `blocks` blocks, so 1 gives ResNet10. `stride` is the first convolution's.
    """
    return nn.Sequential(
        *padding(input_shape),
        conv3x3(image_shape(input_shape)[0], width, stride),
        _norm(width, batchnorm),
        nn.ReLU(inplace=True),
        *(Block(*sizes, skip, batchnorm) for sizes in block_sizes(width, blocks)),
        *pooled_classifier(8 * width, num_classes, dropout),
    )


def preact_resnet18(input_shape: Sequence[int], num_classes: int, width: int = 64) -> nn.Sequential:
    """Build ResNet18 of pre-activation blocks. `width` is the first stage's channel count."""
    return nn.Sequential(
        *padding(input_shape),
        conv3x3(image_shape(input_shape)[0], width),
        *(PreActBlock(*sizes) for sizes in block_sizes(width)),
        *pooled_classifier(8 * width, num_classes),
    )
