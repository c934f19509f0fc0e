"""How fast is mezzo on a GPU, and how much does a step ask of one? `make gpu` runs the scripts that need a GPU."""
