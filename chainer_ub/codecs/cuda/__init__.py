"""The codecs as CUDA kernels."""
