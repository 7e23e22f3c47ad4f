"""Device code. Only these modules and `_runtime.launch` need Triton."""
