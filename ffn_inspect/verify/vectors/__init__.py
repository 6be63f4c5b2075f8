"""The file of test vectors, which docs/porting.md describes."""
