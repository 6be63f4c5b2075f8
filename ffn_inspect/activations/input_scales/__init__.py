"""Static input scales, set against the values that a text brings to their projections."""
