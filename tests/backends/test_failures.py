"""Telling a fault of the environment from a candidate's, by the words that each library has for it."""

import pytest

from amdtune.backends.failures import blames_the_environment, explain, is_out_of_memory
from amdtune.kernels.libraries import StatusError, bind


@pytest.mark.parametrize(
    ("function", "no_memory"),
    [
        ("hipblasLtMatmul", 2),
        ("cublasLtMatmul", 3),
        ("rocblas_gemm_strided_batched_ex", 5),
        ("hipModuleLoadData", 2),
        ("cuLaunchKernel", 2),
        ("hiprtcCompileProgram", 1),
    ],
)
def test_each_library_has_its_own_status_for_no_memory(function, no_memory):
    for status in (1, 2, 3, 5, 209):
        with pytest.raises(StatusError) as caught:
            bind({function: lambda status: status}, function)(status)
        assert is_out_of_memory(caught.value) == blames_the_environment(explain(caught.value)) == (status == no_memory)


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",  # on Windows
        "std::bad_alloc",
        "bad allocation",
        "MIOpen Error: miopenStatusAllocFailed",
        "hipErrorOutOfMemory",
        "ROCm linker /opt/rocm/llvm/bin/ld.lld not found. Set 'TRITON_HIP_LLD_PATH' to its path.",
        "No working C++ compiler found in torch._inductor.config.cpp.cxx",
        "Compiler: cl is not found.",
        "Ninja is required to load C++ extensions",
        "fatal error: 'hip/hip_runtime.h' file not found",
        "fatal error: stdlib.h: No such file or directory",
        "Cannot open include file: 'stdlib.h': No such file or directory",
        "failed to open libnvrtc-builtins.so.13.0",
        "can't start new thread",
    ],
)
def test_what_the_user_can_mend_is_the_environments(message):
    assert blames_the_environment(explain(RuntimeError(message)))


@pytest.mark.parametrize(
    "message",
    ["out of resource: shared memory, Required: 98304, Hardware limit: 65536", "an illegal memory access was met"],
)
def test_a_kernel_that_does_not_fit_the_chip_is_to_blame(message):
    assert not blames_the_environment(explain(RuntimeError(message)))
