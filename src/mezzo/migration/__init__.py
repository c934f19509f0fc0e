"""Opening what an earlier release pickled, such as `torch.save(model)` of a prepared model.

Pickle stores the module path of every class and function. Importing one of the earlier paths gives a module that
holds only the names below, and imports their new homes on first use.
"""

import functools
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED: dict[str, dict[str, str]] = {
    "mezzo.casting": {},
    "mezzo.casting.carry": {"Carrier": "mezzo.migration.stand_ins:Carrier"},
    "mezzo.casting.fp8_linear": {"Fp8Linear": "mezzo.engine.fp8_linear:Fp8Linear"},
    "mezzo.casting.pipelines": {"_blank": "mezzo.integrations.diffusers:_blank"},
    "mezzo.casting.rules": {"Rules": "mezzo.migration.stand_ins:Fields"},
    "mezzo.launch": {},
    "mezzo.launch.models": {"InFp32": "mezzo.tools.run.models:InFp32"},
    "mezzo.optim": {},
    "mezzo.optim.average": {"Average": "mezzo.training.average:Average"},
    "mezzo.optim.lean": {"_rebuild": "mezzo.migration.stand_ins:rebuild_optimizer"},
    "mezzo.optim.weights": {
        "_Remainder": "mezzo.migration.stand_ins:Fields",
        "_load": "mezzo.engine.lean_weights.state_dicts:load",
        "_after_load": "mezzo.engine.lean_weights.state_dicts:after_load",
    },
}


class _Importer:
    """Python's finder and loader for the earlier paths."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MOVED:
            return None
        return ModuleSpec(name, self, is_package=not _MOVED[name])  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


def _find(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_MOVED[module][name])


def install() -> None:
    # First, or a folder that an upgrade left behind with only `__pycache__` in it would be found instead.
    sys.meta_path.insert(0, _Importer())
