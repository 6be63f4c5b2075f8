"""Measures diffusers and timm to write their catalogs, and scores the tool against them."""
