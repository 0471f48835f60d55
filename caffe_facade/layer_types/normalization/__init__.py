"""Layers that divide by a measure of size: BatchNorm, LRN and MVN."""
