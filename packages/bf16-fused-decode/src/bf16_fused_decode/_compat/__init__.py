"""What we know of transformers: its private names, its masks, and a call of `generate`."""
