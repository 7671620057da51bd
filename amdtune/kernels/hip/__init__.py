"""HIP C++ kernels, compiled at run time by hipRTC. The same source runs through NVRTC."""
