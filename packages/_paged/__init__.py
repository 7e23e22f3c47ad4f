"""Paged attention: a call becomes a `Problem`, which `choice` gives to kernel families.

This folder is linked into two packages, so it imports only itself and `_runtime`.
"""
