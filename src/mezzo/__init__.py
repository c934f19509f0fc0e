"""Low precision for PyTorch that you can switch on and trust.

Start with `Runtime`. Its `prepare` is the only change that a training loop needs.

Example:
    >>> model = torch.nn.Linear(4, 1)
    >>> model, optimizer = mezzo.Runtime("bf16", "cpu").prepare(model, torch.optim.AdamW(model.parameters()))
    >>> model(torch.ones(4)).square().mean().backward()
    >>> optimizer.step()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mezzo import migration
from mezzo.errors import MezzoError

if TYPE_CHECKING:
    from mezzo import sampling
    from mezzo.engine.linear_loss import linear_cross_entropy
    from mezzo.policy import Policy
    from mezzo.runtime import Runtime
    from mezzo.tools.compare import compare
    from mezzo.tools.doctor import diagnose
    from mezzo.tools.memory import predict_memory
    from mezzo.tools.tune import tune

__all__ = [
    "MezzoError",
    "Policy",
    "Runtime",
    "compare",
    "diagnose",
    "linear_cross_entropy",
    "predict_memory",
    "sampling",
    "tune",
]

# Loaded on first use, so that the command line can answer --help without importing torch.
_HOMES = {
    "Policy": "mezzo.policy",
    "Runtime": "mezzo.runtime",
    "linear_cross_entropy": "mezzo.engine.linear_loss",
    "predict_memory": "mezzo.tools.memory",
    "diagnose": "mezzo.tools.doctor",
    "tune": "mezzo.tools.tune",
    "compare": "mezzo.tools.compare",
}

migration.install()


def __getattr__(name: str) -> Any:
    if name == "sampling":
        return import_module("mezzo.sampling")
    if name not in _HOMES:
        raise AttributeError(f"module 'mezzo' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
