"""Finds the atoms in a program: bands and chosen rows or columns wherever it can, and evaluated pairs elsewhere."""
