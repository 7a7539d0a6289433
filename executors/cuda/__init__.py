"""Runs regions on an NVIDIA GPU. Building a plan needs neither CuPy nor a GPU, and linking one needs both."""
