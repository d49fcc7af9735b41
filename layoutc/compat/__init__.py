"""Drop-in replacements for libraries that no longer run."""
