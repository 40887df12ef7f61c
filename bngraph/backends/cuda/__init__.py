"""Generated CUDA kernels: their source, their compiler and their launch through CuPy."""
