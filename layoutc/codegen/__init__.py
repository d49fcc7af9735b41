"""Stage 3: the Triton source that is generated for a layout."""
