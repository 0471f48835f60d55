"""The ops that layers are written against, and the terms that describe them to a back end."""
