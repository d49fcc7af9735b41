"""Patterns: the immutable trees that each mean one predicate `allowed(head, query, key)`."""
