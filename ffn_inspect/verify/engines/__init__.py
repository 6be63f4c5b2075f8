"""A port of the model, whose outputs are judged."""
