"""What the tests and the benchmarks both use: servers, a plain client, the oracle, models and fuzzers."""
