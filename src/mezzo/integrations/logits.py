"""`logits=False`: a transformers model's own loss, with its head deferred into `linear_cross_entropy`.

The model's `forward` runs as it is written. While it has labels, its head returns `DeferredLogits`.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from mezzo._torch.compiler import compile_only_callees
from mezzo._torch.modules import uncompiled
from mezzo.engine import layers
from mezzo.engine.deferred_logits import DeferredLogits, NoLogits, NoLogitsError
from mezzo.engine.fp8 import is_converted
from mezzo.errors import UsageError

_MODELS = "transformers.modeling_utils"
_PROBE_TOKENS = 4


class _Forward:
    """Takes the place of the model's `forward`. As an object it is copied and pickled with the model."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.inner = layers.instance_forward(model)
        self.is_on = True
        self.head: nn.Module | None = None
        self.around: Callable[..., Any] | None = None
        """Gets a call with labels, and the function that runs it. It may use the deferred logits."""
        self.callers: list[int | None] = []
        """The threads that are in a call with labels. None is one that the compiler traces."""
        names = list(self.__signature__.parameters)
        self.labels_place = names.index("labels") if "labels" in names else sys.maxsize

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers and `generate` read it to choose the model's inputs."""
        return inspect.signature(MethodType(type(self.model).forward, self.model))

    @compile_only_callees
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        labels = args[self.labels_place] if len(args) > self.labels_place else kwargs.get("labels")
        if labels is None or not self.is_on:
            return self._run(args, kwargs)
        if not is_dynamo_compiling():
            self.follow_head()
        caller = None if is_dynamo_compiling() else threading.get_ident()
        self.callers.append(caller)
        try:
            outputs = self._run(args, kwargs) if self.around is None else self.around(self._run, args, kwargs)
            return _without_logits(outputs)
        finally:
            self.callers.remove(caller)

    @compile_only_callees
    def _run(self, args: Any, kwargs: Any) -> Any:
        if self.inner is None:
            return type(self.model).forward(self.model, *args, **kwargs)
        return self.inner(*args, **kwargs)

    def is_deferring(self) -> bool:
        if is_dynamo_compiling():
            return len(self.callers) > 0
        return threading.get_ident() in self.callers or None in self.callers

    def follow_head(self) -> None:
        """Resizing the vocabulary replaces the head, and peft wraps it."""
        model: Any = self.model
        head = model.get_output_embeddings()
        if head is self.head:
            return
        for layer in _linear_layers(model):
            layers.set_instance_forward(layer, _Head(layer, self))
        self.head = head


class _Head:
    def __init__(self, layer: nn.Module, owner: _Forward) -> None:
        self.layer: Any = layer
        self.owner = owner

    def __call__(self, input: Tensor) -> Any:
        if self.owner.is_deferring():
            return DeferredLogits(input, self.layer.weight, self.layer.bias)
        return F.linear(input, self.layer.weight, self.layer.bias)


def _without_logits(outputs: Any) -> Any:
    if isinstance(outputs, tuple):
        return tuple([NoLogits() if isinstance(value, DeferredLogits) else value for value in outputs])
    for name, value in list(outputs.items()):
        if isinstance(value, DeferredLogits):
            outputs[name] = NoLogits()
    return outputs


def _refusal(model: nn.Module, cause: str) -> UsageError:
    return UsageError(f"logits=False cannot serve {type(model).__name__}: {cause}. Prepare it with logits=True.")


def language_model_in(model: nn.Module) -> Any:
    """The transformers model, also inside a wrapper such as peft's. It refuses any other."""
    kind = sys.modules[_MODELS].PreTrainedModel if _MODELS in sys.modules else ()
    found = next((module for module in model.modules() if isinstance(module, kind)), None)
    if found is None:
        raise UsageError(
            f"logits=False is for a transformers model's own loss, and {type(uncompiled(model)).__name__} is none. "
            "Compute its loss with mezzo.linear_cross_entropy(hidden, head.weight, targets)."
        )
    _linear_layers(found)
    return found


def _linear_layers(model: Any) -> list[nn.Module]:
    """The head, or the copies of it that a wrapper chooses between."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise _refusal(model, "it has no language-model head")
    leaves = [module for module in head.modules() if next(module.parameters(recurse=False), None) is not None]
    name = next((name for name, module in model.named_modules() if module is head), "its head")
    for leaf in leaves:
        forward = layers.instance_forward(leaf)
        is_linear = type(leaf).forward is nn.Linear.forward and leaf.weight.shape == leaves[0].weight.shape
        if not (is_linear and (forward is None or isinstance(forward, _Head) or is_converted(leaf))):
            raise _refusal(model, f"{name} is no plain nn.Linear, but has an adapter or a forward of its own")
    return leaves


def forward_of(model: nn.Module) -> _Forward | None:
    """What `drop` has put in. If a library has wrapped that since, the head still leads to it."""
    for forward in map(layers.instance_forward, model.modules()):
        if isinstance(forward, (_Forward, _Head)):
            return forward.owner if isinstance(forward, _Head) else forward
    return None


def drop(model: nn.Module) -> None:
    """Have a model compute its loss without logits."""
    inner = language_model_in(model)
    forward = forward_of(inner)
    if forward is None:
        forward = _Forward(inner)
        layers.set_instance_forward(inner, forward)
    forward.follow_head()
    forward.is_on = True


def are_dropped(model: nn.Module) -> bool:
    forward = forward_of(model)
    return forward is not None and forward.is_on


def restore(model: nn.Module) -> None:
    forward = forward_of(model)
    if forward is not None:
        forward.is_on = False


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    were_dropped = are_dropped(model)
    restore(model)
    try:
        yield
    finally:
        if were_dropped:
            drop(model)


@contextmanager
def dropping(models: Sequence[nn.Module]) -> Iterator[None]:
    """Around their preparing, after which they can be tried. If one needs its logits, all are left with them."""
    inner = list(map(language_model_in, models))
    try:
        for model in inner:
            drop(model)
        yield
        for model in inner:
            _refuse_head_in_block(model)
            _try_call(model)
    except BaseException:
        for model in inner:
            restore(model)
        raise


def _refuse_head_in_block(model: Any) -> None:
    """FSDP frees a block's weights as it returns, which is before the loss."""
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        if module is not model and hasattr(module, "unshard") and head in module.modules():
            raise _refusal(model, f"its head is in {name}, an FSDP block that blocks= must leave out")


def _try_call(model: Any) -> None:
    """Only a call shows what the model does with its logits, so make one on a few tokens."""
    if model.main_input_name != "input_ids":  # Such as audio. Its first real call will tell.
        return
    device = next(model.parameters()).device
    tokens = torch.ones((1, _PROBE_TOKENS), dtype=torch.int64, device=device)
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            outputs = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens, return_dict=True)
    except NoLogitsError as error:
        raise _refusal(model, f"its forward needs the logits for {error.use}") from error
    except Exception:  # It needs more than tokens, and a model's own checks share no narrower base.
        return
    finally:
        for module, training in modes.items():
            module.training = training
    if not any(isinstance(value, NoLogits) for value in outputs.values()) and outputs.get("logits") is not None:
        raise _refusal(model, "it computes its logits without calling its head")
