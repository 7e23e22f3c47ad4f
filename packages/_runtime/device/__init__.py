"""Device code that the packages share. Importing any of it imports Triton."""
