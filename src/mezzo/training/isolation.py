"""Keeping one updater's gradients out of another's step, as a generator's must stay out of its critic's."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch.tensors import put_grad, set_grad, version
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.records import RECORD, peek_all

_all: "weakref.WeakSet[Isolation]" = weakref.WeakSet()


class Isolation:
    """Of one updater. Whatever else is in the `.grad` of its parameters has come from a plain backward pass."""

    def __init__(self, optimizers: Sequence[Optimizer], models: Iterable[nn.Module]) -> None:
        self._optimizers = optimizers
        self._models = models
        self._listed: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()
        _all.add(self)
        self.claim()

    def _parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self._optimizers for parameter in parameters_of(optimizer)]

    def claim(self) -> None:
        """Drop what other updaters left on these parameters before they were this one's."""
        parameters = self._parameters()
        for parameter, record in zip(parameters, peek_all(parameters), strict=True):
            if record.engine is not None:
                record.has_updater = True
            if hasattr(parameter.grad, RECORD):
                put_grad(parameter, None)

    @contextmanager
    def around_backward(self) -> Iterator[None]:
        """Other updaters' parameters keep the `.grad` that they had.

        The rest may have an optimiser that the user steps. So they get their gradients, with a mark.
        """
        own = set(map(id, self._parameters()))
        theirs = [p for other in list(_all) if other is not self for p in other._parameters() if id(p) not in own]
        held = {p: p.grad for p, record in zip(theirs, peek_all(theirs), strict=True) if record.has_updater}
        rest = [p for p in (*self._prepared(), *theirs) if p.requires_grad and id(p) not in own and p not in held]
        before = [p.grad is not None and (id(p.grad), version(p.grad)) for p in rest]
        for parameter in held:
            put_grad(parameter, None)
        try:
            yield
        finally:
            for parameter, grad in held.items():
                put_grad(parameter, None)
                if grad is not None:
                    set_grad(parameter, grad)
            for parameter, earlier in zip(rest, before, strict=True):
                if parameter.grad is not None and (id(parameter.grad), version(parameter.grad)) != earlier:
                    vars(parameter.grad)[RECORD] = True

    def _prepared(self) -> list[Tensor]:
        """Listed once, since walking a model is slow."""
        for model in self._models:
            if model not in self._listed:
                self._listed[model] = list(model.parameters())
        return [parameter for parameters in self._listed.values() for parameter in parameters]
