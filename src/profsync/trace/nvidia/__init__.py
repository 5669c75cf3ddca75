"""The databases of NVIDIA's profilers."""
