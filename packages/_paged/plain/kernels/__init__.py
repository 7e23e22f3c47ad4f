"""Their device code. `P` is a `Problem`, and `W` a `family.Work`."""
