"""What counts as frozen, and refusing a run that would pack nothing or train nothing.

A model in which no layer is frozen, and which nothing trains, is for inference: all of it is frozen, and marked so.
Freezing a packed weight by hand, as peft does, takes its mark away, and an optimiser may then hold it.
"""

import functools
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch import hooks
from mezzo.engine.frozen import packing
from mezzo.engine.frozen.choosing import choose, is_table
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.layers import own_modules
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.records import peek, peek_all, record_of
from mezzo.errors import UsageError, log
from mezzo.policy import Policy


def settle(
    models: Sequence[nn.Module], policy: Policy, trained: Collection[Tensor] = (), earlier: Iterable[nn.Module] = ()
) -> None:
    """Before these models are prepared: freeze those that are for inference, or undo that if the policy packs nothing.

    `trained` is what an optimiser or a trainer holds, and `earlier` are the models that run under the policy already.
    """
    for record in peek_all(parameter for model in models for parameter in model.parameters()):
        if record.holds_adapter:  # To prepare a merged model is to ask for all of it to be packed.
            record.holds_adapter = False
    if policy.frozen is None:
        for model in models:
            _thaw(model)
        return
    training = [model for model in models if any(parameter in trained for parameter in model.parameters())]
    for model in training:
        check_trainable(model.parameters(), f"This {type(model).__name__}")
    is_all_trained = training and len(training) == len(models)
    if is_all_trained and not any(has_frozen_layer(model, policy) for model in (*models, *earlier)):
        raise UsageError(
            f"{policy.frozen} packs frozen layers, but every layer of this {type(models[0]).__name__} trains. Freeze "
            "it and add an adapter, such as peft's LoRA, or train all of it under a preset such as bf16 or "
            "bf16-minimal. If another model is the one to pack, prepare that first, or in the same call."
        )
    for model in [model for model in models if model not in training]:
        if has_frozen_layer(model, policy):
            _notice_small_share(model, policy)
        else:
            freeze(model)


def has_frozen_layer(model: nn.Module, policy: Policy) -> bool:
    """One that the policy packs. A table does not count, since some are fixed by design."""
    tables = {p for module in model.modules() if is_table(module) for p in module.parameters(recurse=False)}
    return not tables.issuperset(choose(model, policy, ()))


def freeze(model: nn.Module) -> None:
    _install()
    for parameter in _own_parameters(model):
        if parameter.requires_grad:
            parameter.requires_grad = False
            parameter.grad = None
            record_of(parameter).is_for_inference = True


def _thaw(model: nn.Module) -> None:
    parameters = _own_parameters(model)
    marked = [p for p, record in zip(parameters, peek_all(parameters), strict=True) if record.is_for_inference]
    is_undone = bool(marked) and _are_for_inference(parameters)
    for parameter in marked:
        record_of(parameter).is_for_inference = False
        if is_undone:
            if isinstance(parameter, PackedWeight):
                packing.unpack(parameter)
            parameter.requires_grad = True


def _own_parameters(model: nn.Module) -> list[Tensor]:
    return list(dict.fromkeys(p for module in own_modules(model) for p in module.parameters(recurse=False)))


def _are_for_inference(parameters: Sequence[Tensor]) -> bool:
    """Only a packed weight sees that it is frozen by hand. With none, the sign of that is that something trains."""
    packed = [parameter for parameter in parameters if isinstance(parameter, PackedWeight)]
    if not packed and any(parameter.requires_grad for parameter in parameters):
        return False
    return any(peek(parameter).is_for_inference for parameter in packed or parameters)


def check_trainable(parameters: Iterable[Tensor], holder: str) -> None:
    own = list(parameters)
    if True in [record.is_for_inference for record in peek_all(own)] and _are_for_inference(own):
        raise UsageError(
            f"{holder} has weights that cannot train: their model was prepared with no optimiser and nothing frozen, "
            "so it is for inference, and all of it was frozen to be packed. To train an adapter on top, add peft's "
            "LoRA first, or call model.requires_grad_(False) and then add your own. To train all of it, prepare it "
            "with its optimiser under a preset such as bf16."
        )


def check_optimizer(optimizer: Optimizer) -> None:
    check_trainable(parameters_of(optimizer), f"This {type(optimizer).__name__}")


@functools.cache
def _install() -> None:
    hooks.after_method(Optimizer, "__init__", check_optimizer)


def _notice_small_share(model: nn.Module, policy: Policy) -> None:
    """Some models freeze a layer or two as they are built, as a detector does its stem."""
    sizes = [(p.numel(), p.requires_grad) for p in model.parameters() if not nn.parameter.is_lazy(p)]
    share = sum(size for size, trains in sizes if not trains) / sum(size for size, _ in sizes)
    if share < 0.5 and not model.training:
        log.warning(
            f"{policy.frozen} packs only what is frozen, which is {share:.0%} of this {type(model).__name__}. "
            "For inference, call model.requires_grad_(False) before it is prepared."
        )
