"""Layouts: a pattern compiled for given lengths, with their files, caches and exports."""
