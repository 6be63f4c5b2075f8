"""The rule by which a mixture of experts routes, and the weights that serve it."""
