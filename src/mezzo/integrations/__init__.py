"""The only code that knows other libraries' classes."""

from types import ModuleType

from mezzo.integrations import diffusers


def find(item: object) -> ModuleType | None:
    """The module whose `prepare` takes this object."""
    return diffusers if diffusers.is_pipeline(item) else None
