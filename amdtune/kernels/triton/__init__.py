"""Triton kernels. Each module lists `schedules` for a chip and a call, and `build`s a function from one."""
