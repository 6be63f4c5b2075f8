"""Tell what a black box computes: the inputs to give it, the mistakes to try, and the search for its form."""
