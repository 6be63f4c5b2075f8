"""Computation on real weights. torch starts here."""
