"""A graph of any model's own step, on a static cache."""
