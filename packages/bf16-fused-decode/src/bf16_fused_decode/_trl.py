"""All that depends on TRL's `GRPOTrainer` and `RLOOTrainer`.

A trainer keeps its own loop, micro-batches and logs. In the invariant mode, the passes that score its
completions are answered by us, since TRL's own multiply by the head's weight in another order.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ._compat.sharding import is_sharded
from ._model.fp32_head import Fp32Head
from ._model.support import source_of_noise
from ._runtime.wrappers import unwrapped
from .logprobs import score_tokens

Tensor = torch.Tensor
_SERVED = ("GRPOTrainer", "RLOOTrainer")
_SCORING, _UNDO = "_get_per_token_logps_and_entropies", "_fused_decode_undo"
_SAMPLING, _BATCHING = "_generate_single_turn", "use_transformers_continuous_batching"
_UNSCORED = -100
# Settings with which the model's `generate` does not run, or a graph cannot hold its step.
_IN_NO_MODE = {
    "use_vllm": "vLLM would sample; set use_vllm=False",
    "use_liger_kernel": "Liger replaces the model's layers; set use_liger_kernel=False",
    "neftune_noise_alpha": "NEFTune adds noise to the embeddings; set neftune_noise_alpha=None",
}
_NOISE_REMEDIES = {
    "p": "disable_dropout=True",
    "attention_dropout": "model_init_kwargs={'attention_dropout': 0.0}",
    "jitter_noise": "model_init_kwargs={'router_jitter_noise': 0.0}",
}


def is_trainer(given: Any) -> bool:
    """It raises for a trainer that is not served."""
    kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(given).__mro__]
    served = any(("trl", name) in kinds for name in _SERVED)
    if not served and ("transformers", "Trainer") in kinds:
        raise TypeError(
            f"got a {type(given).__name__}; expected TRL's {' or '.join(_SERVED)}, or a model"
        )
    return served


def models_of(trainer: Any) -> list[Any]:
    """The policy, and the reference model if there is one."""
    return [unwrapped(x) for x in (trainer.model, trainer.ref_model) if x is not None]


def require_supported(trainer: Any, invariant: bool) -> None:
    if cause := _why_unsupported(trainer) or (invariant and _why_not_invariant(trainer)):
        raise ValueError(f"cannot accelerate this trainer: {cause}")
    if getattr(trainer.args, _BATCHING, None) and not invariant:
        raise ValueError(
            "cannot accelerate this trainer: only the invariant mode serves generate_batch; "
            f"pass invariant=True, or set {_BATCHING}=False"
        )


def _why_unsupported(trainer: Any) -> str | None:
    for name, cause in _IN_NO_MODE.items():
        if getattr(trainer.args, name, None):
            return cause
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed is not supported; use FSDP2, by fsdp=True and fsdp_config={'version': 2}"
    if plugin := getattr(trainer.accelerator.state, "fsdp_plugin", None):
        if plugin.fsdp_version != 2:
            return "FSDP1 is not supported; set fsdp_config={'version': 2}"
        if isinstance(plugin.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy):
            return "weights on the CPU are not supported; set fsdp_config={'cpu_offload': False}"
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    for name in ("tp_size", "cp_size", "sp_size"):
        if getattr(layout, name, 1) > 1:
            return f"only data parallelism is supported; set {name}=1"
    for name, module in unwrapped(trainer.model).named_modules():
        if noise := source_of_noise(module):
            remedy = _NOISE_REMEDIES.get(noise, f"its {noise} to 0")
            return f"{name} is random while it trains; set {remedy}"
    return None


def _why_not_invariant(trainer: Any) -> str | None:
    policy = unwrapped(trainer.model)
    if policy.dtype == torch.float16:
        return "the model is in float16; set model_init_kwargs={'dtype': 'float32'}"
    if getattr(policy, "is_quantized", False):
        return "the model is quantised; set quantization_config=None"
    if trainer.args.fp16:
        return "the mode computes in bfloat16; set fp16=False and bf16=True"
    if trainer.generation_config.temperature != trainer.temperature:
        return (
            "generation_kwargs has a temperature, which the loss ignores; set temperature instead"
        )
    if getattr(trainer.args, _BATCHING, None) and not hasattr(type(trainer), _SAMPLING):
        return f"it has no {_SAMPLING}, as TRL 1.20 has; set {_BATCHING}=False"
    if not _scores_as_we_think(trainer):
        return f"its {_SCORING} does not ask the model for log-probabilities as TRL 1.20's does"
    return None


def _scores_as_we_think(trainer: Any) -> bool:
    """A stand-in for the model must be asked what we answer, and be believed."""
    tokens, asked = torch.arange(1, 9, device="cpu").view(2, 4), []
    scores = -tokens[:, 1:].float()

    def model(
        input_ids: Tensor, attention_mask: Tensor, labels: Tensor, fused_lm_head: bool
    ) -> Any:
        asked.append(labels[:, 1:] != _UNSCORED)
        return SimpleNamespace(log_probs=scores, entropy=-scores)

    try:
        found = getattr(type(trainer), _SCORING)(
            trainer, model, tokens, (tokens < 8).long(), 2, compute_entropy=True
        )
    except (AttributeError, TypeError, ValueError):  # what a changed interface raises
        return False
    believed = found[0].equal(scores[:, 1:]) and found[1].equal(-scores[:, 1:])
    return believed and [x.tolist() for x in asked] == [[[False, True, True], [False, True, False]]]


@contextlib.contextmanager
def attaching(trainer: Any, invariant: bool, has_run: Callable[[], bool]) -> Iterator[None]:
    """Around the acceleration of its models. If that raises, the trainer is left untouched."""
    detach(trainer)
    with contextlib.ExitStack() as undo:
        if getattr(trainer.args, "cast_lm_head_to_fp32", False):
            for model in models_of(trainer):
                _take_over_head(model.lm_head, undo)
        yield
        scorer = _Scorer(trainer) if invariant else None
        if scorer:
            setattr(trainer, _SCORING, scorer)
            undo.callback(delattr, trainer, _SCORING)
        if getattr(trainer.args, _BATCHING, None):
            setattr(trainer, _SAMPLING, functools.partial(_sample_without_cast, trainer))
            undo.callback(delattr, trainer, _SAMPLING)
        guard = _guard(lambda: has_run() and (scorer is None or scorer.has_run))
        trainer.add_callback(guard)
        undo.callback(trainer.remove_callback, guard)
        setattr(trainer, _UNDO, undo.pop_all())


def detach(trainer: Any) -> None:
    if undo := vars(trainer).pop(_UNDO, None):
        undo.close()


def _sample_without_cast(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """For `generate_batch`, TRL would round the master weights and the rotary frequencies for good."""
    in_bf16, trainer.args.bf16 = trainer.args.bf16, False
    try:
        return getattr(type(trainer), _SAMPLING)(trainer, *arguments, **keywords)
    finally:
        trainer.args.bf16 = in_bf16


def _take_over_head(head: Any, undo: contextlib.ExitStack) -> None:
    """TRL replaces its `forward`, which a copy of the model could not follow. A class does the same."""
    layers = [layer for layer in head.modules() if isinstance(layer, torch.nn.Linear)]
    if any(map(is_sharded, layers)):
        raise ValueError("with cast_lm_head_to_fp32, accelerate the trainer before fully_shard")
    if replaced := vars(head).pop("forward", None):
        undo.callback(setattr, head, "forward", replaced)
    for layer in layers:
        vars(layer).pop("forward", None)  # ours, if the model was accelerated before
        undo.callback(setattr, layer, "__class__", type(layer))
        layer.__class__ = Fp32Head


class _Scorer:
    """TRL's own method, on a stand-in for the model that it is given."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.has_run = trainer, False

    def __call__(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        self.has_run, stand_in = True, functools.partial(self._answer, model)
        usual = getattr(type(self._trainer), _SCORING)
        return usual(self._trainer, stand_in, *arguments, **keywords)

    def _answer(self, model: Any, *, labels: Tensor, fused_lm_head: bool, **inputs: Any) -> Any:
        scored = labels[:, 1:] != _UNSCORED
        scores = score_tokens(model, scored, self._trainer.temperature, inputs, True)
        return SimpleNamespace(
            log_probs=scores.logprobs, entropy=scores.entropies, aux_loss=scores.aux_loss
        )


def _guard(has_run: Callable[[], bool]) -> Any:
    from transformers import TrainerCallback

    class RequireAcceleration(TrainerCallback):
        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            if not has_run():
                raise RuntimeError(
                    "this trainer has sampled or scored in a way that accelerate does not know; "
                    "call restore(trainer) to train without it"
                )

    return RequireAcceleration()
