"""Teaching from labelled trees, without torch."""
