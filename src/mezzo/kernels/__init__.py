"""Fast routes, each beside the plain reference that defines it."""
