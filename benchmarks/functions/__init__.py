"""What a FlexAttention user brings: mask functions, score functions and video."""
