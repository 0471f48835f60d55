"""`make gpu-check`: tests, timings and sanitizers on a GPU host that may be offline.

The modules here and in `stages` need only the standard library, as they run before anything is
installed. All that touches the GPU is in `programs`, and runs in child processes.
"""
