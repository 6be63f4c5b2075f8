"""GGUF, the format of llama.cpp: metadata and tensors in one file, or in the numbered parts of a split one."""
