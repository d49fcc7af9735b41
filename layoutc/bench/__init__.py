"""Races a pattern against other ways of computing attention."""
