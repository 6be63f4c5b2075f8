"""The code that a recomputed FFN is compared with."""
