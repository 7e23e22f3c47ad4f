"""The invariant mode: each sum has one order, which follows from a token's place in its text."""
