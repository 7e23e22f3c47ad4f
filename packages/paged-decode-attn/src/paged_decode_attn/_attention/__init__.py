"""Paged attention: a call becomes a `Problem`, which `choice` gives to kernel families."""
