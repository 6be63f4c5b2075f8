"""Rank layers by their output error on the inputs that real text gives them in A's model."""
