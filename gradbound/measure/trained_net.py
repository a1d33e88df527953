"""The quantities that generalisation measures share. Each is computed once, when first needed."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from gradbound.adapt.copying import private_copy
from gradbound.adapt.embeddings import refuse_float_masks, take_embeddings
from gradbound.adapt.examples import Examples
from gradbound.adapt.losses import Loss
from gradbound.adapt.tracing import Step, Trace
from gradbound.data.split import proportional_subset
from gradbound.errors import DataError
from gradbound.fast import Use, prepare
from gradbound.measure.chunks import chunk_size, in_chunks
from gradbound.measure.structure import CONVOLUTIONS, PRODUCTS, Layer, Network
from gradbound.measure.ties import keeping_ties
from gradbound.runtime import backward_in_eval_mode, torch_generator
from gradbound.safeguards.task import Task

Function = Callable[[Tensor], Tensor]
# Flatness asks for the noise that adds this much to the training error, on average over the draws.
ADDED_ERROR, NOISE_DRAWS = 0.1, 10
# So many of them find where the search begins.
ROUGH_DRAWS = 2
# The draws differ more than samples of this size do, so each one is tried on such a sample.
EXAMPLES_PER_DRAW = 256
MOST_NOISE_KEPT = 2**26
# Magnitude-aware noise has the variance σ²w² + ε².
EPSILON = 1e-3
# The embeddings of so many texts are in memory at once.
EMBEDDED_AT_ONCE = 128
SOME_EXAMPLES = 1000
# Where paths merge, their bounds add up to this power.
MERGES = {"add": 1, "cat": 2}
SCALINGS = {"mul": 1, "rmul": 1, "multiply": 1, "div": -1, "truediv": -1, "divide": -1}


class NotApplicableError(Exception):
    """A measure has no value for this net. The message says why."""


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the logit of each label, less the largest other logit."""
    others = logits.scatter(1, labels[:, None], -math.inf)
    return logits.gather(1, labels[:, None])[:, 0] - others.max(1).values


def squares(tensors: list[Tensor]) -> np.ndarray:
    """Return the squared Frobenius norm of each tensor."""
    return np.array([float(tensor.double().square().sum()) for tensor in tensors])


def _gradients(total: Tensor, by: list[Tensor]) -> tuple[Tensor, ...]:
    if not total.requires_grad or not all(tensor.requires_grad for tensor in by):
        raise NotApplicableError("the model's outputs have no gradient by its input")
    return torch.autograd.grad(total, by, retain_graph=True, materialize_grads=True)


def _log_scaling(step: Step) -> float:
    """Return ln c² for a step that multiplies by a constant c, as a scaled branch does."""
    if step.name not in SCALINGS:
        return 0.0
    constant = step.args[-1]
    if not isinstance(constant, int | float):
        raise NotApplicableError(f"a branch applies {step.name} with a tensor")
    return 2 * SCALINGS[step.name] * np.log(abs(constant))


def _crossing(rising: Callable[[float], float], start: float, step: float) -> float | None:
    """Walk to where the function passes 0, if that is near, and interpolate in the last step."""
    before = rising(start)
    step = -step if before > 0 else step
    for steps in range(1, 21):
        if ((after := rising(start + steps * step)) > 0) != (before > 0):
            return start + step * (steps - after / (after - before))
        before = after
    return None


def _is_vector(weight: Tensor) -> bool:
    return weight.squeeze().dim() < 2


def _is_softmax_of(outputs: Tensor, logits: Tensor) -> bool:
    """Tell whether the outputs are the logits' probabilities, or the logarithms of those."""
    logarithms = logits.log_softmax(1).to(outputs)
    return logarithms.allclose(outputs, 1e-4, 1e-5) or logarithms.exp().allclose(
        outputs, 1e-4, 1e-30
    )


def _before_softmax(model: nn.Module, x: Tensor) -> Tensor:
    """Return the earliest tensor of the pass whose softmax the model returns, however it does."""
    if len(x) == 1:  # The adapter may double a single example.
        return _before_softmax(model, torch.cat([x, x]))[:1]
    with Trace(model, x) as trace:
        outputs = model(x)
    tensors = (x, *(result for step in trace.steps for result in step.results))
    alike = (t for t in tensors if t.is_floating_point() and t.numel() == outputs.numel())
    found = (logits for t in alike if _is_softmax_of(outputs, logits := t.reshape_as(outputs)))
    return next(found, outputs)


@dataclass(frozen=True)
class TrainedNet:
    """A checked model in eval mode, with its data and, if it is known, its initialisation."""

    given: nn.Module
    initial: nn.Module | None
    train: Examples
    held_out: Examples | None
    loss: Loss
    seed: int

    @classmethod
    def of(cls, task: Task, initial: nn.Module | None, seed: int) -> "TrainedNet":
        held_out = task.held_out.examples() if task.held_out else None
        return cls(task.model, initial, task.sample.examples(), held_out, task.loss, seed)

    @cached_property
    def model(self) -> nn.Module:
        """A frozen copy."""
        return private_copy(self.given).requires_grad_(False)

    @cached_property
    def unfolded(self) -> tuple[Network, Network | None]:
        """The trained and the initial network."""
        start = None if self.initial is None else Network.of(self.initial, self.train)
        return Network.of(self.given, self.train), start

    @cached_property
    def network(self) -> Network:
        """The network, with BatchNorm folded in where that is possible."""
        return self.unfolded[0].folded(self.train)

    @cached_property
    def weights(self) -> list[Tensor]:
        """w, as the pass uses it."""
        return self.network.weights()

    @cached_property
    def moves(self) -> dict[Tensor, Tensor]:
        """Maps each weight w to w − w₀."""
        now, start = self.unfolded
        if start is None:
            raise NotApplicableError("it needs the initial weights")
        if self.network is not now:
            start = start.folded(self.train)
            if len(start.names) != len(self.weights):
                raise NotApplicableError("the initial model's BatchNorm cannot be folded in")
        initial = self.network.weights_in(start)
        return {weight: weight - then for weight, then in zip(self.weights, initial, strict=True)}

    @cached_property
    def matrices(self) -> list[Tensor]:
        """The weights of the layers, and any others but vectors such as biases and scales."""
        if any(step.name == "batch_norm" for step in self.network.steps):
            raise NotApplicableError("a BatchNorm cannot be folded into the layer before it")
        if any(
            isinstance(m, torch.jit.ScriptModule) and [*m.buffers()] for m in self.model.modules()
        ):
            raise NotApplicableError("TorchScript hides what its buffers do to the weights")
        of_layers = {layer.weight for layer in self.network.layers}
        if not (found := [w for w in self.weights if w in of_layers or not _is_vector(w)]):
            raise NotApplicableError("the model has no weight matrix")
        return found

    @cached_property
    def layers(self) -> list[Layer]:
        """The dense and convolutional layers, if the model has no other weights but biases."""
        layers, steps = self.network.layers if self.matrices else [], self.network.steps
        inside = [weight for layer in layers for weight in layer.step.weights]
        inside += [w for s in steps for w in s.weights if s.name == "add" and _is_vector(w.tensor)]
        plain = {name for weight in inside if not weight.is_computed for name in weight.names}
        for name in self.network.names:
            if name not in plain:
                name = self.network.given_name(name)
                raise NotApplicableError(f"{name} belongs to no plain dense or convolutional layer")
        return layers

    @cached_property
    def lipschitz_layers(self) -> list[Layer]:
        """The layers, if their norms bound the net. Paths may be added or concatenated."""
        layers = self.layers
        for step in self.network.steps:
            is_merged = len(step.inputs) > 1 and (step.name not in MERGES or "alpha" in step.kwargs)
            if is_merged or "norm" in step.name:
                raise NotApplicableError(
                    f"no product of norms bounds a model that applies {step.name}"
                )
        return layers

    @cached_property
    def spectral_sq(self) -> np.ndarray:
        """‖W_i‖₂² of each layer."""
        return np.array([layer.norm_sq(layer.weight) for layer in self.lipschitz_layers])

    @cached_property
    def frobenius_sq(self) -> np.ndarray:
        """‖W_i‖²_F of each layer."""
        return squares([layer.weight for layer in self.lipschitz_layers])

    def log_product(self, norms_sq: np.ndarray) -> float:
        """Return ln (Σ over paths of Π ‖W_i‖)², which for a chain is Σ ln ‖W_i‖²."""
        steps = self.network.steps
        if all(len(step.inputs) == 1 for step in steps):
            return np.log(norms_sq).sum()
        factors = dict(zip((layer.step for layer in self.layers), np.log(norms_sq), strict=True))
        reached: dict[Tensor, float] = {}
        for step in steps:
            power = MERGES.get(step.name, 1) / 2
            logs = [power * reached.get(tensor, 0.0) for tensor in step.inputs]
            merged = np.logaddexp.reduce(logs) / power + factors.get(step, _log_scaling(step))
            reached |= dict.fromkeys(step.results, merged)
        return merged

    @cached_property
    def _ends_in_softmax(self) -> bool:
        outputs = self.model(self.train.x[:8].clone())
        if outputs.dim() != 2 or outputs.shape[1] < 2:
            raise NotApplicableError("it needs a logit for each class")
        totals = outputs.sum(1), outputs.exp().sum(1)
        return any(bool((total - 1).abs().max() < 1e-4) for total in totals)

    def _logits(self, model: nn.Module, use: Use) -> Function:
        if self._ends_in_softmax:
            return partial(_before_softmax, model)
        return prepare(model, use, len(self.train))

    @torch.no_grad()
    def margins_of(self, examples: Examples, network: Function | None = None) -> np.ndarray:
        """Return the margin of each example, under the model or under another network."""
        run = self._logits(self.model, "losses") if network is None else network
        return in_chunks(examples, lambda c: margins(run(c.x.clone()), c.y), self._chunk_size)

    @cached_property
    def _chunk_size(self) -> int:
        return chunk_size(self.model, self.train)

    @cached_property
    def margins(self) -> np.ndarray:
        """The margin of each training example."""
        return self.margins_of(self.train)

    @cached_property
    def gamma_sq(self) -> float:
        """γ², where γ is the 10th percentile of the training margins."""
        if (gamma := float(np.percentile(self.margins, 10))) <= 0:
            raise NotApplicableError("a tenth of the training examples have no positive margin")
        return gamma**2

    def predicted(self, examples: Examples) -> Examples:
        """Replace the labels by the model's predictions."""
        network, size = self._logits(self.model, "losses"), self._chunk_size
        with torch.no_grad():
            labels = [network(part.x.clone()).argmax(1) for part in examples.chunks(size)]
        return Examples(examples.x, torch.cat(labels))

    @cached_property
    def differentiable(self) -> tuple[nn.Module, Callable[[Examples], Iterator[Examples]]]:
        """The model with floating-point inputs, and what gives it some examples, part by part."""
        try:
            if self.train.x.is_floating_point():
                refuse_float_masks(self.model, self.train.x)
                return self.model, lambda examples: iter([examples])
            embedded = take_embeddings(model := private_copy(self.model), self.train.x)
        except DataError as error:
            raise NotApplicableError(str(error)) from error
        return model, lambda examples: map(embedded, examples.chunks(EMBEDDED_AT_ONCE))

    @cached_property
    def some(self) -> Examples:
        """The training examples for what costs several passes, and varies little among them."""
        return self.train.take(proportional_subset(self.train.y.cpu().numpy(), SOME_EXAMPLES, 0))

    def _chunks(self, examples: Examples) -> Iterator[Examples]:
        model, parts = self.differentiable
        for part in parts(examples):
            yield from part.chunks(chunk_size(model, part))

    @contextlib.contextmanager
    def _differentiating(self, chunk: Examples) -> Iterator[Tensor]:
        model = self.differentiable[0]
        with torch.enable_grad(), backward_in_eval_mode(model), keeping_ties(model, chunk.x):
            yield chunk.x.detach().requires_grad_()

    def gradients(
        self, examples: Examples, outputs: Callable[[Tensor, Tensor], Tensor]
    ) -> Iterator[Tensor]:
        """Yield ∇ₓf for the columns f of outputs(logits, labels), of shape (rows, columns, d)."""
        network = self._logits(self.differentiable[0], "probing")
        for chunk in self._chunks(examples):
            with self._differentiating(chunk) as x:
                totals = outputs(network(x.clone()), chunk.y).reshape(len(x), -1).sum(0).unbind()
            found = (_gradients(total, [x])[0].flatten(1) for total in totals)
            yield torch.stack(list(found), 1)

    @cached_property
    def _kept_gradients(self) -> list[Tensor]:
        return list(self.gradients(self.train, margins))

    def margin_gradients(self, examples: Examples) -> Iterable[Tensor]:
        """Give `gradients` of the margins. Several measures share those on the training data."""
        is_kept = examples is self.train and examples.x.is_floating_point()
        return self._kept_gradients if is_kept else self.gradients(examples, margins)

    def hidden_gradients(self, examples: Examples) -> Iterator[tuple[Tensor, list[list[Tensor]]]]:
        """Yield each chunk's margins, with each hidden layer's values and the gradient by them."""
        model, first = self.differentiable[0], next(self._chunks(examples))
        network = partial(_before_softmax, model) if self._ends_in_softmax else model

        def hidden(chunk: Examples) -> tuple[Tensor, list[Tensor]]:
            with self._differentiating(chunk) as x, Trace(model, x) as trace:
                found = margins(network(x.clone()), chunk.y)
            layers = (s for s in trace.steps if s.weights and s.name in (*PRODUCTS, *CONVOLUTIONS))
            return found, list(dict.fromkeys(step.inputs[0] for step in layers))[1:]

        # Two sizes tell the layers that have a row for each example.
        two, three = (hidden(first.take(torch.arange(n) % len(first)))[1] for n in (2, 3))
        pairs = enumerate(zip(two, three, strict=False))
        if not (places := [i for i, (a, b) in pairs if (len(a), len(b)) == (2, 3)]):
            raise NotApplicableError("the model has no hidden layer")
        for chunk in self._chunks(examples):
            # The adapter may double a single example.
            size = len(chunk)
            found, layers = hidden(
                chunk if size > 1 else chunk.take(torch.zeros(2, dtype=torch.long))
            )
            with torch.enable_grad():
                gradients = _gradients(found.sum(), layers := [layers[i] for i in places])
            both = zip(layers, gradients, strict=True)
            yield found.detach()[:size], [[h.detach()[:size], g[:size]] for h, g in both]

    def _tolerated_noise(
        self, std: Callable[[float, Tensor], Tensor | float], guess: float
    ) -> float:
        """Find the σ at which noise with this std adds 0.1 to the training error.

        Every σ gets the same draws, so the error is smooth enough to interpolate.
        """
        noisy = private_copy(self.network.model)
        network, weights = prepare(noisy, "losses", len(self.train)), self.network.weights(noisy)
        order = torch.randperm(len(self.train), generator=torch_generator(self.seed, "flatness"))
        size = min(EXAMPLES_PER_DRAW, len(order))
        samples = order[torch.arange(NOISE_DRAWS * size) % len(order)].view(NOISE_DRAWS, size)
        target = (self.margins[samples.numpy()] <= 0).mean() + ADDED_ERROR
        if target >= 1 - 1 / len(self.train.y.unique()):
            raise NotApplicableError("the training error is within 0.1 of guessing's already")

        def noise_of(draw: int) -> list[Tensor]:
            generator = torch_generator(self.seed, "flatness", draw)
            return [torch.randn(w.shape, generator=generator).to(w) for w in self.weights]

        is_small = sum(w.numel() for w in weights) * NOISE_DRAWS <= MOST_NOISE_KEPT
        noises = cache(noise_of) if is_small else noise_of

        def excess(draws: int, log_sigma: float) -> float:
            errors, stds = [], [std(math.exp(log_sigma), mean) for mean in self.weights]
            for draw, sample in enumerate(samples[:draws]):
                parts = zip(weights, self.weights, stds, noises(draw), strict=True)
                for weight, mean, scale, noise in parts:
                    weight.copy_(mean + scale * noise)
                errors.append(~(self.margins_of(self.train.take(sample), network) > 0))
            return math.sqrt(np.mean(errors)) - math.sqrt(target)

        # A few draws may never err enough, as when each leaves only the commonest class.
        for draws in (ROUGH_DRAWS, NOISE_DRAWS):
            rough = _crossing(partial(excess, draws), math.log(guess), 0.7)
            if rough is not None and (
                (found := _crossing(partial(excess, NOISE_DRAWS), rough, 0.15)) is not None
            ):
                return math.exp(found)
        raise NotApplicableError("no size of noise adds just 0.1 to the training error")

    @cached_property
    def sigma(self) -> float:
        """The std of the noise on every parameter that adds 0.1 to the training error."""
        if not (norm_sq := squares(self.weights).sum()):
            raise NotApplicableError("the model has no weights")
        typical = math.sqrt(norm_sq / sum(weight.numel() for weight in self.weights))
        return self._tolerated_noise(lambda sigma, _: sigma, typical / 2)

    @cached_property
    def magnitude_sigma(self) -> float:
        """The same as `sigma`, for noise whose variance at a weight w is σ²w² + ε²."""
        return self._tolerated_noise(lambda sigma, w: (sigma**2 * w**2 + EPSILON**2).sqrt(), 0.3)
