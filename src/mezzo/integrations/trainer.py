"""A `transformers.Trainer` or a subclass, such as TRL's and sentence-transformers', around a prepared model.

A trainer has no precision plug-in, and needs none. Its models carry the policy, `.grad` is in true units when it clips,
and the optimiser that it makes follows its parameters. So its own mixed precision has only to be switched off.
"""

import functools
import sys
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from mezzo._torch import hooks, tagging
from mezzo._torch.compiler import on_import
from mezzo._torch.modules import uncompiled
from mezzo.distributed.joining import Strategy
from mezzo.distributed.layout import Blocks
from mezzo.distributed.placing import Placement
from mezzo.engine import layers, lost_parameters
from mezzo.engine.core import Engine
from mezzo.engine.frozen import freezing
from mezzo.engine.preparing import prepare_model
from mezzo.engine.records import RECORD
from mezzo.errors import UsageError, log
from mezzo.integrations import accelerate
from mezzo.kernels.cpu import pages

_HOST = "transformers.trainer"
_FLAGS = ("bf16", "fp16", "tf32", "bf16_full_eval", "fp16_full_eval")

_others: weakref.WeakKeyDictionary[Any, weakref.WeakSet[nn.Module]] = weakref.WeakKeyDictionary()
"""Each trainer's other models, which its accelerator forgets as training starts."""


def is_trainer(value: object) -> bool:
    return _HOST in sys.modules and isinstance(value, sys.modules[_HOST].Trainer)


def prepare(trainer: Any, placement: Placement, offload: bool, blocks: Blocks | None) -> None:
    engine = placement.engine
    if offload or placement.strategy is Strategy.FSDP:
        setting = "offload=True" if offload else "strategy='fsdp'"
        raise UsageError(f"A trainer places and replicates its model itself. Drop {setting}.")
    _refuse_unsupported(trainer, engine)
    optimizer = accelerate.unwrapped(trainer.optimizer)
    if optimizer is not None:
        placement.check(optimizer)
    model = _model_of(trainer)
    earlier = _engine_of(model)
    accelerate.take_over([model], engine.device)
    placement.place_models([model], offload, blocks, None)
    _take_over(trainer, engine, earlier)
    if optimizer is not None:
        placement.place_optimizer(optimizer)
    if trainer.model_init is not None:
        trainer.call_model_init = functools.partial(_call_model_init, trainer, placement)


@functools.cache
def install() -> None:
    """A trainer that is handed a prepared model takes its precision too, as soon as it is used."""
    on_import(_HOST, _hook_into)


def _hook_into(host: ModuleType) -> None:
    for name in ("train", "evaluate", "predict"):
        hooks.before_method(host.Trainer, name, _follow_model)
    hooks.before_method(host.Trainer, "train", _check_trainable)
    hooks.after_method(host.Trainer, "__init__", lambda trainer: _hook_references(trainer.__class__))
    hooks.after_method(host.Trainer, "create_accelerator_and_postprocess", _keep_flags_off)


@functools.cache
def _hook_references(kind: type) -> None:
    """TRL can run the reference over the whole dataset as it builds the trainer."""
    if hasattr(kind, "compute_ref_log_probs"):
        hooks.before_method(kind, "compute_ref_log_probs", _follow_model)


def _keep_flags_off(trainer: Any) -> None:
    """Each trial of a hyperparameter search gets a new accelerator."""
    if RECORD in vars(trainer):
        _turn_off_mixed_precision(trainer.accelerator)


def _check_trainable(trainer: Any, /, *_: Any, **__: Any) -> None:
    """Its optimiser would be given only what is not frozen."""
    if trainer.model_init is None:
        freezing.check_trainable(trainer.model.parameters(), f"This {type(trainer).__name__}'s model")


def _follow_model(trainer: Any, /, *_: Any, **__: Any) -> None:
    model = _model_of(trainer)
    earlier = vars(trainer).get(RECORD)
    own = _engine_of(model)
    engine = own or earlier  # A model that replaces a prepared one would otherwise run with the flags off.
    if engine is not None and own is not earlier:
        _refuse_unsupported(trainer, engine)
        _prepare(model, engine)  # The trainer may have given it adapters, or another `forward`.
        _take_over(trainer, engine, earlier)


def _model_of(trainer: Any) -> nn.Module:
    """The trainer's model, or the prepared one around which it has put peft's."""
    model: Any = uncompiled(trainer.model)
    base: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base if layers.is_prepared(base) and not layers.is_prepared(model) else model


def _engine_of(model: nn.Module) -> Engine | None:
    record = layers.record_in(model)
    return record.scope.engine if record is not None and record.is_model else None


def _refuse_unsupported(trainer: Any, engine: Engine) -> None:
    accelerate.refuse_unsupported(trainer.accelerator, engine.device)
    if trainer.args.n_gpu > 1:
        raise UsageError(
            f"The trainer would spread each batch over {trainer.args.n_gpu} GPUs with DataParallel, whose replicas no "
            "policy reaches. Launch with torchrun for DDP, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    is_users = trainer.optimizer is not None and not trainer.state.global_step and trainer.model_init is None
    if is_users:
        lost_parameters.check_only(trainer.optimizer, [trainer.model, *_other_models(trainer)])


def _take_over(trainer: Any, engine: Engine, earlier: Engine | None) -> None:
    """Bring all but the trainer's own model under the engine. One that the user gave another precision keeps it."""
    others = _others.setdefault(trainer, weakref.WeakSet())
    for other in dict.fromkeys([*_other_models(trainer), *others]):
        others.add(other)
        if _engine_of(other) in (None, earlier, engine):
            _prepare(other, engine)
    _replace_flags(trainer, engine)
    trainer.remove_callback(_trimming_callback())
    if engine.is_lean and engine.device.type == "cpu":
        trainer.add_callback(_trimming_callback())
    vars(trainer)[RECORD] = engine


@tagging.as_stored
def _prepare(model: nn.Module, engine: Engine) -> None:
    accelerate.take_over([model], engine.device)
    prepare_model(model, engine)
    engine.models.add(model)


def _other_models(trainer: Any) -> Iterator[nn.Module]:
    """A reference, a teacher or a reward model, to which the trainer's flags applied, and the parts of a loss."""
    loss = getattr(trainer, "loss", None)
    losses = loss.values() if isinstance(loss, dict) else [loss]
    for held in (getattr(trainer, "ref_model", None), *accelerate.models_of(trainer.accelerator), *losses):
        if isinstance(held, nn.Module):
            yield from _beside(trainer.model, uncompiled(held))


def _beside(model: nn.Module, module: nn.Module) -> Iterator[nn.Module]:
    """A loss that holds the model stays in fp32, since a temperature multiplies the errors of its similarities."""
    own = set(model.parameters())
    if own.issuperset(module.parameters()):
        return
    if own.isdisjoint(module.parameters()):
        yield module
        return
    for child in module.children():
        yield from _beside(model, child)


def _call_model_init(trainer: Any, placement: Placement, /, *args: Any, **kwargs: Any) -> nn.Module:
    """Each `train()` starts from a new model."""
    model: nn.Module = type(trainer).call_model_init(trainer, *args, **kwargs)
    placement.place_models([model], False, None, None)
    return model


def _replace_flags(trainer: Any, engine: Engine) -> None:
    args = trainer.args
    accelerator = trainer.accelerator
    flags = [flag for flag in _FLAGS if getattr(args, flag)]
    replaced = [f"{flag}=True" for flag in flags]
    if accelerator.native_amp and not (args.bf16 or args.fp16):
        replaced.append(f"mixed_precision={accelerator.mixed_precision!r}")
    for flag in flags:
        setattr(args, flag, False)
    _turn_off_mixed_precision(accelerator)
    if replaced and trainer.is_world_process_zero():
        log.warning(f"mezzo's {engine.policy} replaces the trainer's {' and '.join(replaced)}.")


def _turn_off_mixed_precision(accelerator: Any) -> None:
    accelerator.native_amp = False
    accelerator.scaler = None


@functools.cache
def _trimming_callback() -> type:
    class TrimHeap(sys.modules[_HOST].TrainerCallback):  # type: ignore[misc, name-defined, unused-ignore]
        """The freed gradients would stay resident beside the next step's logits, which are too large for the heap."""

        def on_step_end(self, *_: Any, **__: Any) -> None:
            pages.trim_heap()

    return TrimHeap
