"""Generators of kernels. They emit what `lowering` decided, for any vector width."""
