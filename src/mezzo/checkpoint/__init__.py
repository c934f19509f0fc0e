"""Checkpoints that survive a kill, resume bit for bit and never run code. See docs/checkpoints.md."""

from mezzo.checkpoint.loading import load
from mezzo.checkpoint.modules import full_state_dict
from mezzo.checkpoint.saving import save

__all__ = ["full_state_dict", "load", "save"]
