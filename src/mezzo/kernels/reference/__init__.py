"""Plain PyTorch that defines what each fast route computes."""
