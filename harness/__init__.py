"""The tests and the benchmarks share this package: servers, a plain client, the oracle, models and fuzzers."""
