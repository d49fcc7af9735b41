"""Functions of a query's and a key's positions, as programs: what `where` parses and `from_mask_mod` traces."""
