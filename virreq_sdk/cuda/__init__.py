"""CUDA kernels and their launcher. Importing these modules needs no GPU: PyCUDA and NVRTC load on first use."""
