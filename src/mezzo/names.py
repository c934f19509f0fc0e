"""Module and parameter names as the user wrote them."""


def plain_name(name: str) -> str:
    """Drop the level that `torch.compile` adds to a dotted name."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
