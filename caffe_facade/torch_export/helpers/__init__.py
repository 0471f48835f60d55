"""PyTorch code for the layers that `torch.nn` lacks. A model.py gets a copy of those that it uses.

The exporter reads these files as text and never imports them. So they hold only functions and
classes, with names that no other file here has, and use only `library.IMPORTS` and each other.
"""
