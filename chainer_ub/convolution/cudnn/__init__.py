"""The GPU engine: cuDNN, and im2col on CuPy where cuDNN cannot serve."""
