"""Small synthetic datasets for `make shards`, the tests and the benchmarks."""
