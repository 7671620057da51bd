"""Our own kernels. They know shapes and chips, and nothing of the tuner."""
