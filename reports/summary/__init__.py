"""A report's first screen: the scorecard, its headline and advice, and what a reader must know beside them."""
