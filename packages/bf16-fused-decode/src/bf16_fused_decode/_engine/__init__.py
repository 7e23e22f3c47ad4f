"""Runs the fused families on a paged cache. It knows nothing of transformers."""
