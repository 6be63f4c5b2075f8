"""An FFN's arithmetic on real weights: its forward pass, its router and their sum."""
