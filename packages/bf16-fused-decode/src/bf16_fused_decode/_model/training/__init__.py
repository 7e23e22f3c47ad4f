"""The invariant mode in the model's own forward pass, which a trainer calls."""
