"""Token IDs have no gradient, so their embeddings take their place as the model's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from gradbound.adapt.examples import Examples
from gradbound.adapt.interface import EMBEDDINGS, interface_of, set_interface
from gradbound.adapt.packing import Field, pack, unpack
from gradbound.errors import DataError, ModelError

NO_GRADIENT = (
    "Input gradients need floating-point inputs, not whole numbers, unless those are token IDs "
    "that go into an nn.Embedding once and as they are. Scale pixels as the model expects them; "
    "for other tokens, pass the embeddings."
)


def tables_of(model: nn.Module) -> dict[str, nn.Embedding]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Embedding)}


def _token_table(model: nn.Module, x: Tensor, inputs: Mapping[str, Tensor]) -> tuple[str, str]:
    """Name the largest table that looks up one of the inputs, and that input."""
    tables = tables_of(model)
    lookups: dict[nn.Module, list[Tensor]] = {table: [] for table in tables.values()}
    hooks = [t.register_forward_pre_hook(lambda t, ids: lookups[t].extend(ids)) for t in lookups]
    model(x.clone())
    for hook in hooks:
        hook.remove()
    found = [
        (name, key)
        for name, table in tables.items()
        for key, ids in inputs.items()
        if any(torch.equal(ids.long(), seen.long()) for seen in lookups[table])
    ]
    name, key = max(found, key=lambda pair: tables[pair[0]].num_embeddings, default=("", ""))
    if not key or len(lookups[tables[name]]) > 1:
        raise DataError(NO_GRADIENT)
    return name, key


@torch.no_grad()
def take_embeddings(model: nn.Module, x: Tensor) -> Callable[[Examples], Examples]:
    """Change the model in place to take embeddings, and return what turns its examples into such.

    `x` are a few of those examples. The IDs stay beside the embeddings, for masks and positions.
    """
    interface = interface_of(model)
    fields = interface.fields or (Field.of("tokens", x),)
    name, key = _token_table(model, x, unpack(fields, x))
    table = tables_of(model)[name]
    extended = (Field.of(EMBEDDINGS, table(unpack(fields, x)[key])), *fields)
    set_interface(model, replace(interface, fields=extended, embedding=name))

    @torch.no_grad()
    def embedded(examples: Examples) -> Examples:
        inputs = unpack(fields, examples.x)
        vectors = table(inputs[key])
        return replace(examples, x=pack(extended, inputs | {EMBEDDINGS: vectors}, vectors.dtype))

    return embedded


def fix_table(model: nn.Module, declare: bool) -> None:
    """Leave the table out of the weights. A bound on a training sample needs it to be frozen."""
    table = model.get_submodule(name := interface_of(model).embedding)
    if any(weight.requires_grad for weight in table.parameters()):
        raise ModelError(
            f"The gradients are by the embeddings from {name}, so that table must be fixed. If it "
            "never saw the data, freeze it"
            + (f" and say so: independent={[name]!r}." if declare else ".")
        )
    for key, weight in list(table.named_parameters(recurse=False)):
        delattr(table, key)
        table.register_buffer(key, weight.detach())


def refuse_float_masks(model: nn.Module, x: Tensor) -> None:
    """The gradient would be by the mask, and not by the tokens beside it."""
    is_whole = interface_of(model).whole_columns(x)
    if is_whole is not None and is_whole.any() and tables_of(model):
        floats = x[:, ~is_whole]
        if ((floats == 0) | (floats == 1)).all():
            raise DataError(
                "Beside the token IDs, the only floating-point inputs are all 0 or 1, like a mask. "
                "Pass a mask as whole numbers, so that the gradient is taken by the embeddings."
            )


def take_tokens_again(model: nn.Module) -> None:
    """Undo `take_embeddings`, if it was done."""
    if (interface := interface_of(model)).embedding:
        set_interface(model, replace(interface, fields=interface.fields[1:], embedding=""))


def gradient_note(model: nn.Module) -> str:
    """Say where the gradients are taken, if that is not at all of the inputs."""
    interface = interface_of(model)
    if name := interface.embedding:
        return f"gradients are by the token embeddings from {name}, at its given weights"
    whole = ", ".join(field.name for field in interface.fields if field.dtype)
    return whole and f"gradients are by the floating-point inputs, and not by {whole}"


def continuous_part(model: nn.Module, examples: Examples) -> Examples:
    """Zero the IDs and masks among the inputs: they have no gradient, so no variance to count."""
    is_whole = interface_of(model).whole_columns(examples.x)
    return (
        examples if is_whole is None else replace(examples, x=examples.x.masked_fill(is_whole, 0))
    )
