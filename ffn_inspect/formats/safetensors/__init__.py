"""Safetensors files, alone or as shards with an index."""
