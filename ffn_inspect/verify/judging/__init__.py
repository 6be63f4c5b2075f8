"""From the outputs of two sides to verdicts."""
