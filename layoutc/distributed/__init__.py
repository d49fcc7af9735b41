"""Attention on a sequence that is split over the ranks of a process group."""

from layoutc.distributed.sharded import attention

__all__ = ["attention"]
