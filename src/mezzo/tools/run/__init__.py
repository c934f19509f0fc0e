"""Running somebody's script as Python would, and every change that mezzo makes to PyTorch around it."""
