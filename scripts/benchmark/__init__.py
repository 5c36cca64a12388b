"""Times slipwarp's features, and compares it with other tools. See docs/benchmark.md."""
