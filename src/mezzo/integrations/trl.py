"""TRL's `SFTTrainer` around a model with `logits=False`. Beside the loss, it logs the entropy and the token accuracy.

Early releases read those from the logits. Later ones ask a fused head of their own, whose tiles take more memory than
the chunks here, and which this stands in for.
"""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo.engine.deferred_logits import DeferredLogits, NoLogits
from mezzo.integrations import logits
from mezzo.kernels.operands import Args, Kwargs

# B batch, T tokens.

_SFT = "trl.trainer.sft_trainer"
_IGNORED = -100

Run = Callable[[Args, Kwargs], Any]


def install() -> None:
    on_import(_SFT, _hook_into)


def has_own_loss(trainer: Any) -> bool:
    """Whether this is one of TRL's other trainers, such as those for DPO and GRPO."""
    homes = [kind.__module__ for kind in type(trainer).__mro__ if "compute_loss" in vars(kind)]
    return any(home.startswith("trl.") and home != _SFT for home in homes)


def _hook_into(module: ModuleType) -> None:
    hooks.around_method(module.SFTTrainer, "compute_loss", _compute_loss)
    if hasattr(module, "entropy_from_logits"):
        hooks.around_method(module, "entropy_from_logits", _entropy)


def _compute_loss(plain: Callable[..., Any], trainer: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    forward = logits.forward_of(trainer.model)
    if forward is None or not forward.is_on:
        return plain(trainer, model, *args, **kwargs)
    if hasattr(sys.modules[_SFT], "add_fused_lm_head"):
        forward.around = functools.partial(_as_fused_head, trainer.args.loss_type == "nll")
        model = functools.partial(_call_unfused, model)
    else:
        forward.around = _with_summary
    try:
        return plain(trainer, model, *args, **kwargs)
    finally:
        forward.around = None


def _call_unfused(model: Callable[..., Any], /, *, fused_lm_head: bool = False, **inputs: Any) -> Any:
    return model(**inputs)


def _as_fused_head(is_summed: bool, run: Run, args: Args, kwargs: Kwargs) -> Any:
    """If the trainer only sums the log-probabilities, each is their mean, which spares backward a matmul."""
    outputs = run(args, {name: value for name, value in kwargs.items() if name not in ("labels", "shift_labels")})
    deferred = outputs.logits
    labels_BT = kwargs.get("shift_labels")
    if labels_BT is None:
        deferred = deferred[:, :-1]
        labels_BT = kwargs["labels"][:, 1:]
    labels_BT = labels_BT.to(deferred.device)
    counted_BT = labels_BT != _IGNORED
    entropies_BT, choices_BT = deferred.summarise()
    losses = F.cross_entropy(deferred.flatten(0, 1), labels_BT.flatten(), reduction="sum" if is_summed else "none")
    losses_BT = counted_BT * (losses / counted_BT.sum().clamp(min=1)) if is_summed else losses.view_as(labels_BT)
    aux_loss = outputs.get("aux_loss")
    return sys.modules["trl.trainer.utils"].FusedCausalLMOutput(
        log_probs=-losses_BT,
        entropy=entropies_BT * counted_BT,
        is_top1=choices_BT == labels_BT,
        label_mask=counted_BT,
        aux_loss=aux_loss if isinstance(aux_loss, Tensor) else losses.new_zeros(()),
    )


class _Summary(NoLogits):
    """As much of the logits as the trainer reads: it slices their positions, and takes the likeliest words."""

    def __init__(self, entropies_BT: Tensor, choices_BT: Tensor) -> None:
        self.entropies_BT = entropies_BT
        self.choices_BT = choices_BT

    def __getitem__(self, index: tuple[Any, ...]) -> "_Summary":
        return _Summary(self.entropies_BT[index[:-1]], self.choices_BT[index[:-1]])

    def contiguous(self) -> "_Summary":
        return self

    def argmax(self, dim: int) -> Tensor:
        return self.choices_BT


def _with_summary(run: Run, args: Args, kwargs: Kwargs) -> Any:
    outputs = run(args, kwargs)
    if isinstance(outputs.get("logits"), DeferredLogits):
        outputs["logits"] = _Summary(*outputs["logits"].summarise())
    return outputs


def _entropy(plain: Callable[..., Tensor], values: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return values.entropies_BT if isinstance(values, _Summary) else plain(values, *args, **kwargs)
