"""The back end behind SGLang's `--attention-backend paged_decode_attn`."""
