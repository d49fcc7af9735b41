"""Which orders of tokens a predicate suggests, and how to sort by them."""
