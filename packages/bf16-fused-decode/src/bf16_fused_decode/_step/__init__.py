"""The fused decode step: its ops, their checks, and its graph."""
