"""The Triton source that is generated for a layout."""
