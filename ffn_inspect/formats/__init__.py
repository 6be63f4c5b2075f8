"""File formats: from the bytes of a source to a config and named tensors."""
