"""One detector for each kind of fault. Every file here that defines a `Detector` is found and run."""

import importlib
import pkgutil

from mezzo.tools.doctor.detector import Detector


def every_detector() -> list[type[Detector]]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [kind for kind in Detector.__subclasses__() if any(kind.__module__ == m.__name__ for m in modules)]
