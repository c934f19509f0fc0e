"""What mezzo does to a script or a model from outside: run, diagnose, tune, compare and size it."""
