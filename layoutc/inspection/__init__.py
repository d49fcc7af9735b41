"""Pictures and explanations of a pattern, read from its tables. Nothing here is of size queries x keys."""
