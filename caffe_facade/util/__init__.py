"""Plumbing that every other part may use: the log, traces, and safe writes and forks."""
