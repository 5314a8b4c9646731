"""The fast path: the same layers, in the layout, precision and kernels that suit the machine."""
