"""Searching for the layers that a model needs in fp32."""
