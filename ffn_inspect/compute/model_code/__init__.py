"""Build, contain and watch a model's own code, which is transformers' or its repository's."""
