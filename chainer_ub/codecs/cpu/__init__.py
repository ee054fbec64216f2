"""The codecs as C kernels."""
