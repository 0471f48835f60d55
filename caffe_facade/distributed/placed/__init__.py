"""Blobs, layers and data sets that are spread over ranks."""
