"""The family in Gluon, for Hopper's asynchronous tensor cores."""
