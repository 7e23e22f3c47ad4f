"""One forward pass for the fused families, and the ops of its two modes."""
