"""Weights in one file, or in shards with an index, beside a config: how transformers saves any kind of file."""
