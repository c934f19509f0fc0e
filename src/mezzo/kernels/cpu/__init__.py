"""Fast routes for the CPU."""
