"""The orders in which eager PyTorch adds, and data that tells one order from another."""
