"""Run-time helpers, linked into each kernel package as `_runtime`. Not a public interface."""
