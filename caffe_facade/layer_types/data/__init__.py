"""Layers through which data enters or leaves a net."""
