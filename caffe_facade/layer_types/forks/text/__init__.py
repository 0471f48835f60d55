"""The layers that read text from images."""
