"""Turns what layers record into programs.

A pass is recorded as a list of ops (`recorder`). Functions from list to list then fuse its ops
(`fuse`) and share out its memory (`memory`). `plan` hands the result to a back end, and keeps it.
"""
