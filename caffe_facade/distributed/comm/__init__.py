"""How ranks exchange values, over MPI and NCCL."""
