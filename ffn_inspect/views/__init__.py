"""Results as people and programs read them. A view decides nothing."""
