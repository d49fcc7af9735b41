"""The `layoutc` command."""
