"""What the options of `lc.attention` cost, a decoding step, and the host's time for a call."""
