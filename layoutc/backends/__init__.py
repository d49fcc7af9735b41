"""The ways to run attention on a layout, a package for each, and the choice among them."""
