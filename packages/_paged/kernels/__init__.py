"""Device code that all families share. `P` is a `Problem`, and `W` a `family.Work`."""
