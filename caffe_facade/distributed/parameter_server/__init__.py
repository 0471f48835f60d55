"""Ranks that hold the weights for workers, and the requests between the two."""
