"""The layers that learn embeddings, as of faces."""
