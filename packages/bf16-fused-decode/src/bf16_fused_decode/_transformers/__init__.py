"""Where the step meets the `generate` of transformers."""
