"""Tests against real ROCm headers and libraries, with no GPU. They take minutes, and skip without ROCm."""
