"""Device code of the harness."""
