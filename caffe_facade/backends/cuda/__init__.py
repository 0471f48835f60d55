"""The CUDA back end: the driver API, kernels compiled by NVRTC, cuBLAS and cuDNN.

Importing these modules needs neither a GPU nor NVIDIA's packages. The CUDA runtime API is not
used, as it cannot run on the simulated device that tests this code.
"""
