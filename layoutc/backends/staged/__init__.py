"""Attention in stages that store their blocks: sdd, softmax and dsd."""
