"""Predicting the memory of a training step, by running it on tensors that have shapes but no values."""

from mezzo.tools.memory.predict import predict_memory

__all__ = ["predict_memory"]
