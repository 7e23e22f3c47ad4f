"""The `generate` of transformers, handed to our runners."""
