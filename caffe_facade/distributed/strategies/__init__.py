"""A worker's part in each way of combining the ranks' work."""
