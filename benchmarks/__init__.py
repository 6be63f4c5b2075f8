"""Time ffn-inspect beside its peers: `python -m benchmarks`."""
