"""What it costs to compile a layout: against FlexAttention, at scale, and from the disk cache."""
