"""The families in plain Triton, which serve every card and the interpreter."""
