"""Lowers a pattern to a predicate, plans token orders for it and builds its tile tables."""
