"""Which form were these weights trained with? The loss on a text under each rival of the config's form tells."""
