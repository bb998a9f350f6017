"""Runs kvferry, NIXL and Mooncake side by side. docs/benchmarks.md describes the method."""
