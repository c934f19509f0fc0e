"""Refusing an optimiser that has lost its model, and would step for a whole run without training it.

An optimiser may well hold no model's parameters, as that of a latent does, and a step may well have no gradient. So it
is refused only on a sign that it was meant for a model that no optimiser trains: its parameters were once in a model,
or have the shapes of this one's.
"""

import gc
from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch.modules import uncompiled
from mezzo.engine import backward
from mezzo.engine.layers import record_in
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.records import peek, peek_all
from mezzo.errors import UsageError


def check_prepared(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer], others: Sequence[nn.Module] = ()
) -> None:
    """For those that are given to one call of `prepare`. `others` are the host's models from its earlier calls."""
    held = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
    untrained = [model for model in models if held.isdisjoint(_trainable(model.parameters()))]
    for optimizer in optimizers if untrained else ():
        loose = _outside([*models, *others, *_prepared_models()], optimizer)
        for model in untrained if loose else ():
            if _were_in(model, loose) or _are_copies(model, loose):
                raise _refusal(optimizer, model)


def check_only(optimizer: Optimizer, models: Sequence[nn.Module]) -> None:
    """For a trainer's one optimiser, which can be meant for nothing but its models."""
    trainable = {parameter for model in models for parameter in _trainable(model.parameters())}
    if trainable and trainable.isdisjoint(parameters_of(optimizer)):
        raise _refusal(optimizer, models[0])


def check_idle(optimizer: Optimizer) -> None:
    """For a step whose gradient is zero or missing. No other step pays for this."""
    if not _trainable(parameters_of(optimizer)):
        _check_frozen(optimizer)
        return
    loose = _outside(_prepared_models(), optimizer)
    records = peek_all(loose)
    engines = {record.engine for record in records}
    were_in_a_model = all(record.scope is not None for record in records)
    for model in [model for engine in filter(None, engines) for model in engine.models]:
        trainable = _trainable(model.parameters())
        has_gradient = any(parameter.grad is not None for parameter in trainable)
        is_meant = _were_in(model, loose) or (has_gradient and (were_in_a_model or _are_copies(model, loose)))
        if is_meant and not _has_optimizer(trainable):
            raise _refusal(optimizer, model)


def _check_frozen(optimizer: Optimizer) -> None:
    """That is a phase of the run if another optimiser takes the gradients. If none does, nothing trains."""
    held = set(parameters_of(optimizer))
    for model in [model for model in _prepared_models() if not held.isdisjoint(model.parameters())]:
        reached = [parameter for parameter in _trainable(model.parameters()) if parameter.grad is not None]
        if reached and not _has_optimizer(reached):
            raise _refusal(optimizer, model)


def _prepared_models() -> list[nn.Module]:
    return [model for engine in backward.live_engines() for model in engine.models]


def _trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _outside(models: Iterable[nn.Module], optimizer: Optimizer) -> list[Tensor]:
    """What the optimiser trains, if none of that is in any of these models. A shard stands for a model's parameter."""
    own = _trainable(parameters_of(optimizer))
    known = set(own)
    is_sharded = any(record.shard is not None for record in peek_all(own))
    return [] if is_sharded or not all(known.isdisjoint(model.parameters()) for model in models) else own


def _were_in(model: nn.Module, parameters: Sequence[Tensor]) -> bool:
    record = record_in(uncompiled(model))
    return record is not None and any(peek(parameter).scope is record.scope for parameter in parameters)


def _are_copies(model: nn.Module, parameters: Sequence[Tensor]) -> bool:
    """Master weights that the user keeps by hand are plain tensors."""
    own = _trainable(model.parameters())
    if not all(isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p) for p in (*own, *parameters)):
        return False
    return Counter(p.shape for p in parameters) == Counter(p.shape for p in own)


def _has_optimizer(parameters: Sequence[Tensor]) -> bool:
    if any(record.has_optimizer for record in peek_all(parameters)):
        return True
    # One that was never prepared is unknown until its first step.
    optimizers = [found for found in gc.get_objects() if issubclass(type(found), Optimizer)]
    groups = [group for optimizer in optimizers for group in vars(optimizer).get("param_groups", ())]
    return not set(parameters).isdisjoint(parameter for group in groups for parameter in group["params"])


def _refusal(optimizer: Optimizer, model: nn.Module) -> UsageError:
    return UsageError(
        f"This {type(optimizer).__name__} holds none of the {type(uncompiled(model)).__name__}'s live parameters, so "
        "it would train nothing. It was built on another model or a copy, or before the parameters were replaced or "
        "frozen, as by load_state_dict(assign=True), to_empty, or adding or merging an adapter. Build it from "
        "model.parameters() after that. If it is another model's, prepare that model with it."
    )
