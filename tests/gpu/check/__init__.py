"""`make gpu-check`: the GPU tests on a host that may be offline. Needs only Python and pip."""
