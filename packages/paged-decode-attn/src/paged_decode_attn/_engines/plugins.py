"""The entry points. An engine calls its own at each start, so they only leave a name with it."""

SGLANG_NAME = "paged_decode_attn"


def register_with_vllm() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # Plug-ins share this one name, and another may have it.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__package__}.vllm.Backend")


def register_with_sglang() -> None:
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    choices.add_attention_backend_choices([SGLANG_NAME])
    choices.add_deterministic_attention_backend_choices([SGLANG_NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([SGLANG_NAME])
    register_attention_backend(SGLANG_NAME)(_sglang_backend)


def _sglang_backend(runner: object) -> object:
    from .sglang.backend import Backend

    return Backend(runner)
