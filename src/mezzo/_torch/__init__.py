"""Every private or version-dependent use of PyTorch, behind plain functions."""
