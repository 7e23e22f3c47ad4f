"""Real serving engines, each in a process of its own, and a judge of their tokens."""

from .jobs import Job, log_probability_error, run_engine

__all__ = ["Job", "log_probability_error", "run_engine"]
