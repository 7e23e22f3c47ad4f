"""Input generators, shared by the tests, the benchmarks and the demo."""
