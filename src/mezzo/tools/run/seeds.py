"""CUDA's random stream on another device.

The host and the device share PyTorch's default generator, as in the script edited by hand, until the script gives CUDA
a state of its own. The default generator is then the device's, since models and compiled code draw from it, and the
host's draws are handed another.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.script.patches import Patch, around

_DRAWS = """
    rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson binomial
    random_ uniform_ normal_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_ kaiming_uniform_
"""
DRAWS = frozenset(_DRAWS.split())
"""The functions that take a `generator`. By name, since libraries wrap those of `torch.nn.init`."""
_HOST_STATE = "host_state"
_Generator = torch.Generator


class Seeds:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host: torch.Generator | None = None
        """None while the host and the device share a stream."""

    def stand_ins(self) -> dict[str, Any]:
        """For the functions of `torch.cuda`."""
        return {
            **dict.fromkeys(("manual_seed", "manual_seed_all"), self._seed_device),
            **dict.fromkeys(("seed", "seed_all"), lambda: self._seed_device(_Generator().seed())),
            "initial_seed": torch.default_generator.initial_seed,
            "get_rng_state": lambda device=None: self._device_state(),
            "get_rng_state_all": lambda: [self._device_state()],
            "set_rng_state": self._set_device_state,
            "set_rng_state_all": self._set_device_states,
        }

    def patches(self) -> list[Patch]:
        calls: dict[str, Callable[..., Any]] = {
            "manual_seed": self._seed_both,
            "seed": self._seed_both,
            "initial_seed": lambda original: original() if self.host is None else self.host.initial_seed(),
            "get_rng_state": self._host_state,
            "set_rng_state": self._set_host_state,
        }
        return [around(home, name, call) for home in (torch, torch.random) for name, call in calls.items()]

    def _seed_both(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.host = None
        return original(*args, **kwargs)

    def _seed_device(self, seed: int) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).manual_seed(int(seed))
            return
        self._set_device_state(_Generator().manual_seed(int(seed)).get_state())
        if self.host is None and _has_other_ranks():
            # They may seed by rank and count on equal draws on the host. One seed for both streams would repeat draws.
            self._set_device_state(_Generator().manual_seed(~int(seed) % 2**63).get_state())

    def _device_state(self) -> Tensor:
        if self._device.type != "cpu":
            return torch.as_tensor(torch.get_device_module(self._device).get_rng_state())
        return torch.default_generator.get_state()

    def _set_device_states(self, new_states: Any) -> None:
        for state in list(new_states)[:1]:
            self._set_device_state(state)

    def _set_device_state(self, new_state: Tensor, device: object = None) -> None:
        if len(new_state) != len(self._device_state()):  # One that a real GPU saved means nothing here.
            return
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(new_state.cpu())
        else:
            self._set_states((self.host or torch.default_generator).get_state(), new_state)

    def _host_state(self, original: Callable[[], Tensor]) -> Tensor:
        if self.host is None:
            return original()
        if not is_insider(caller()):
            return self.host.get_state()
        both = original()  # For `fork_rng` and activation checkpoints, which know of no other device.
        setattr(both, _HOST_STATE, self.host.get_state())
        return both

    def _set_host_state(self, original: Callable[[Tensor], None], new_state: Tensor) -> None:
        if self.host is not None and not is_insider(caller()):
            self._set_states(new_state, self._device_state())
        elif hasattr(new_state, _HOST_STATE):
            self._set_states(getattr(new_state, _HOST_STATE), new_state)
        else:
            self.host = None
            original(new_state)

    def _set_states(self, host: Tensor, device: Tensor) -> None:
        torch.default_generator.set_state(device)
        self.host = None if torch.equal(host, device) else _Generator().set_state(host)


def _has_other_ranks() -> bool:
    is_joined = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() > 1 if is_joined else os.environ.get("WORLD_SIZE", "1") != "1"
