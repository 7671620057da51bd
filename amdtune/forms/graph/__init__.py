"""Replaying a whole call as a HIP or CUDA graph."""
