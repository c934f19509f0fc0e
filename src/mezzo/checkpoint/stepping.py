"""Whether one of PyTorch's own optimisers can take a step from what it has loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.nn.parameter import is_lazy

from mezzo.checkpoint import settings
from mezzo.engine.optim import borrowing, general_route, lean, moments
from mezzo.engine.optim.loaded import is_count, is_floating_like, is_number, require
from mezzo.formats import packed_shapes
from mezzo.policy import UINT4

_ADAM = ("step", "exp_avg", "exp_avg_sq")
# What each makes at a parameter's first step, and from then on reads without asking. A subclass may differ.
_STATE: dict[type, tuple[str, ...]] = {
    optim.Adadelta: ("step", "square_avg", "acc_delta"),
    optim.Adafactor: ("step",),
    optim.Adagrad: ("step", "sum"),
    optim.Adam: _ADAM,
    optim.Adamax: ("step", "exp_avg", "exp_inf"),
    optim.AdamW: _ADAM,
    optim.ASGD: ("step", "eta", "mu", "ax"),
    optim.Muon: (),
    optim.NAdam: (*_ADAM, "mu_product"),
    optim.RAdam: _ADAM,
    optim.RMSprop: ("step", "square_avg"),
    optim.Rprop: ("step", "prev", "step_size"),
    optim.SGD: (),
    optim.SparseAdam: _ADAM,
}
# What a setting adds to that.
_ADDED: dict[type, dict[str, str]] = {
    optim.Adam: {"amsgrad": "max_exp_avg_sq"},
    optim.AdamW: {"amsgrad": "max_exp_avg_sq"},
    optim.RMSprop: {"momentum": "momentum_buffer", "centered": "grad_avg"},
}
_COUNTS = ("step", general_route.COUNT)


def check(
    optimizer: optim.Optimizer, earlier_groups: Sequence[Mapping[str, Any]], labels: Mapping[Tensor, str]
) -> None:
    """Call it after loading, so that the user's hooks have had their chance to mend the state."""
    names = settings.arguments_of(type(optimizer)) - {"params"}
    for number, (group, earlier) in enumerate(zip(optimizer.param_groups, earlier_groups, strict=False)):
        settings.check(group, earlier, names, f"group {number}", sized=True)
        for param in group["params"] if type(optimizer) in _STATE else ():
            if not is_lazy(param):
                _check_state(optimizer, group, param, labels[param])


def _check_state(optimizer: optim.Optimizer, group: Mapping[str, Any], param: Tensor, label: str) -> None:
    state = moments.in_parts(optimizer.state.get(param, {}), codes_suffix="")
    shapes = _factors(param) if type(optimizer) is optim.Adafactor else {}
    added = [name for setting, name in _ADDED.get(type(optimizer), {}).items() if group.get(setting)]
    own = (*_STATE[type(optimizer)], *added, *shapes)
    fills_gaps = (
        lean.of(optimizer) is not None and param.dtype is torch.bfloat16 and borrowing.is_adam_or_sgd(optimizer)
    )
    needed = own if any(name in state for name in own) and not fills_gaps else ()
    for name in dict.fromkeys((*own, *_COUNTS, "momentum_buffer")):
        value: Any = state.get(name)
        if value is None and name not in needed:
            continue
        what = f"the {name} of {label!r}"
        if name in _COUNTS:
            require(is_count(value), what, value, "a count")
        elif name in moments.SCALARS:
            require(is_number(value), what, value, "a number")
        elif f"{name}_scales" in state:
            _check_packed(value, state[f"{name}_scales"], state.get(f"{name}_shape"), param, what)
        else:
            shape = shapes.get(name, tuple(param.shape))
            fits = is_floating_like(value, param) and value.shape == shape
            require(fits, what, value, f"a floating tensor of shape {shape}")


def _factors(param: Tensor) -> dict[str, tuple[int, ...]]:
    """The shapes of Adafactor's moments."""
    if param.ndim < 2:
        return {"variance": tuple(param.shape)}
    *batch, rows, columns = param.shape
    return {"row_var": (*batch, rows, 1), "col_var": (*batch, 1, columns)}


def _check_packed(codes: Any, scales: Any, shaped: Any, param: Tensor, what: str) -> None:
    """Only 4-bit codes come with `shaped`."""
    of_codes, of_scales = packed_shapes(param.shape, torch.uint8 if shaped is None else UINT4)
    fits = _is_of(scales, torch.int16) and scales.shape == of_scales
    require(fits, f"the table of scales for {what}", scales, f"a torch.int16 tensor of shape {of_scales}")
    fits = _is_of(codes, torch.uint8) and codes.shape == of_codes
    require(fits, what, codes, f"{8 if shaped is None else 4}-bit codes of shape {of_codes}")
    if shaped is not None:
        empty = (0, *param.shape)
        require(getattr(shaped, "shape", None) == empty, f"the shape of {what}", shaped, f"a tensor of shape {empty}")


def _is_of(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype is dtype and value.layout is torch.strided
