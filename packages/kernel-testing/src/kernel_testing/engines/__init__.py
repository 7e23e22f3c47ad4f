"""Real serving engines, each in a process of its own, and a judge of their tokens."""

from .jobs import Job, engine_environment, log_probability_error, run_engine
from .timing import Load, Timing, Trial, time_vllm, time_vllms
from .trials import MOST_ERROR, MOST_FP8_ERROR, engine_model, serve

__all__ = [
    "MOST_ERROR",
    "MOST_FP8_ERROR",
    "Job",
    "Load",
    "Timing",
    "Trial",
    "engine_environment",
    "engine_model",
    "log_probability_error",
    "run_engine",
    "serve",
    "time_vllm",
    "time_vllms",
]
