"""The only code that knows other libraries' classes."""

import functools
from types import ModuleType

from mezzo.integrations import diffusers, peft, trainer, transformers


@functools.cache
def install() -> None:
    """Hook each library once it is imported. The hooks leave alone a model that was never prepared."""
    transformers.install()
    peft.install()
    trainer.install()


def find(item: object) -> ModuleType | None:
    """The module whose `prepare` takes this object."""
    if trainer.is_trainer(item):
        return trainer
    if transformers.is_pipeline(item):
        return transformers
    return diffusers if diffusers.is_pipeline(item) else None
