"""Benchmarks. Each measures Farhand beside a peer in the same run; `make bench` runs all."""
