"""The entry points. An engine calls its own at each start, so they only leave a name with it."""

SGLANG_NAME = "paged_decode_attn"


def register_with_vllm() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # Plug-ins share this one name, and another may have it.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__package__}.vllm.Backend")
