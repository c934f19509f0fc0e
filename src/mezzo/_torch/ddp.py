"""The part of `DistributedDataParallel` that holds each parameter's dtype, and a process group's timeout."""

import datetime
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

_IGNORED = "_ddp_params_and_buffers_to_ignore"


def default_timeout() -> datetime.timedelta | None:
    """That of the default group, if its backend tells."""
    group: Any = dist.group.WORLD
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


def rebuild_reducer(wrapper: Any) -> None:
    """Make its buckets and hooks anew for the parameters as they now are, with the same settings. Nothing is sent."""
    wrapper._remove_autograd_hooks()
    wrapper.reducer = wrapper.logger = None  # Frees the old buckets before the new ones are made.
    parameters, are_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    is_static = wrapper.static_graph
    wrapper._ddp_init_helper(parameters, are_sparse, names, is_static)
    wrapper._has_rebuilt_buckets = False
    if is_static:
        wrapper.static_graph = False
        wrapper._set_static_graph()
    comm_hooks = wrapper._comm_hooks
    wrapper._comm_hooks = []
    for hook, state in comm_hooks:
        wrapper.register_comm_hook(state, hook)


@contextmanager
def ignoring(module: Any, names: Iterable[str]) -> Iterator[set[str]]:
    """A wrapper that is made in this block leaves these parameters alone too. The block gets those that it would."""
    had_own = _IGNORED in vars(module)
    earlier = getattr(module, _IGNORED, ())
    vars(module)[_IGNORED] = [*earlier, *names]
    try:
        yield set(earlier)
    finally:
        vars(module)[_IGNORED] = earlier
        if not had_own:
            del vars(module)[_IGNORED]


def share_reducer(copy: Any, wrapper: Any) -> None:
    copy.reducer = wrapper.reducer
    copy.logger = wrapper.logger
