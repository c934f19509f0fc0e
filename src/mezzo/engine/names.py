"""Module and parameter names as the user wrote them."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from mezzo._torch.modules import COMPILED_CHILD
from mezzo.engine.shards import local


def plain_name(name: str) -> str:
    """Drop the level that `torch.compile` adds to a dotted name."""
    return ".".join(part for part in name.split(".") if part != COMPILED_CHILD)


def parameter_names(models: Iterable[nn.Module]) -> dict[Tensor, str]:
    """Each parameter's name in the first model that holds it. A sharded one is known by its shard."""
    names: dict[Tensor, str] = {}
    for model in models:
        for name, parameter in model.named_parameters():
            names.setdefault(local(parameter), plain_name(name))
    return names


def unique_labels(parameters: Iterable[Tensor], names: Mapping[Tensor, str]) -> dict[Tensor, str]:
    """A label for each parameter: "weight", then "weight#2" for another model's, and "#1" for no name."""
    taken: Counter[str] = Counter()
    return {parameter: numbered(names.get(parameter, ""), taken) for parameter in parameters}


def numbered(name: str, taken: Counter[str]) -> str:
    """Count one more use of `name`, and return a label for it that no earlier use had. Checkpoints store these."""
    taken[name] += 1
    return name if name and taken[name] == 1 else f"{name}#{taken[name]}"
