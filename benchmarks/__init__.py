"""A folder for each question. Run a script from the repository's root, as `python -m benchmarks.speed.steps`."""
