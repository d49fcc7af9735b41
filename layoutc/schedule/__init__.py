"""What each launch does, and with which kernel and settings. NumPy only, so the estimator calls it too."""
