"""A training step replayed as a CUDA graph: a small net's step is mostly the cost of launches."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradbound.fast.conv_pool import has_only_library_code

Step = Callable[[Tensor, Tensor], Tensor]
EAGER_STEPS = 3


def can_replay(model: nn.Module) -> bool:
    """A graph repeats the kernels of one pass, so the user's own Python would be skipped."""
    on_gpu = all(parameter.is_cuda for parameter in model.parameters())
    return (
        on_gpu
        and has_only_library_code(model)
        and all(
            getattr(module, "momentum", 0) is not None and not isinstance(module, nn.RNNBase)
            for module in model.modules()
        )
    )


class Replayed:
    """The same steps in the same order. The returned loss is overwritten by the next call."""

    def __init__(self, step: Step, batch_size: int) -> None:
        self.step, self.batch_size, self.eager_steps = step, batch_size, 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        if len(y) != self.batch_size:
            return self.step(x, y)
        with torch.cuda.device(x.device):
            if self.eager_steps < EAGER_STEPS:
                return self._warm_up(x, y)
            if self.graph is None:
                self.x, self.y, self.graph = x.clone(), y.clone(), torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=torch.cuda.Stream()):
                    self.loss = self.step(self.x, self.y)
            self.x.copy_(x)
            self.y.copy_(y)
            self.graph.replay()
        return self.loss

    def _warm_up(self, x: Tensor, y: Tensor) -> Tensor:
        """Momentum and the libraries' workspaces must exist before a capture."""
        self.eager_steps += 1
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            loss = self.step(x, y)
        side.synchronize()
        return loss
