"""Reads other projects' sparse attention configs as specs."""
