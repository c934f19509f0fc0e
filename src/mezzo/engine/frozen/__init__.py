"""Frozen weights in 8 and 4 bits: the tensor that stands for one, and which of a model's become such."""
