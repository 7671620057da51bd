// A stand-in for an AMD GPU, loaded ahead of the HIP runtime. It answers for the chip that PRETEND_ARCH names, so that
// the real libraries choose and prepare their kernels, and it notes each launch. It runs no kernel.

#include <hip/hip_ext.h>
#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <cstring>

namespace {

bool is_cdna() { return !strncmp(getenv("PRETEND_ARCH"), "gfx9", 4); }
int processors() { return is_cdna() ? 104 : 48; }

template <typename T>
hipError_t give(T* place, T value) {
    *place = value;
    return hipSuccess;
}

}  // namespace

extern "C" {

int launches;
hipStream_t last_stream;
char last_arguments[4096];  // of a kernel from a code object, as the BLAS libraries' are
size_t last_arguments_size;

hipError_t hipGetDeviceCount(int* count) { return give(count, 1); }
hipError_t hipGetDevice(int* device) { return give(device, 0); }
hipError_t hipSetDevice(int) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipExtGetLastError() { return hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* device, int) {
    *device = {};
    strcpy(device->gcnArchName, getenv("PRETEND_ARCH"));
    device->warpSize = is_cdna() ? 64 : 32;
    device->multiProcessorCount = processors();
    device->sharedMemPerBlock = device->maxSharedMemoryPerMultiProcessor = 65536;
    device->maxThreadsPerBlock = 1024;
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
    if (attribute == hipDeviceAttributeWarpSize) return give(value, is_cdna() ? 64 : 32);
    const bool counts = attribute == hipDeviceAttributeMultiprocessorCount ||
                        attribute == hipDeviceAttributePhysicalMultiProcessorCount;
    return give(value, counts ? processors() : 1);
}

hipError_t hipMalloc(void** memory, size_t size) { return give(memory, malloc(size)); }
hipError_t hipMallocAsync(void** memory, size_t size, hipStream_t) { return give(memory, malloc(size)); }
hipError_t hipFree(void*) { return hipSuccess; }
hipError_t hipFreeAsync(void*, hipStream_t) { return hipSuccess; }
hipError_t hipMemset(void*, int, size_t) { return hipSuccess; }
hipError_t hipMemsetAsync(void*, int, size_t, hipStream_t) { return hipSuccess; }
hipError_t hipStreamQuery(hipStream_t) { return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) {
    return give(status, hipStreamCaptureStatusNone);
}

hipError_t hipModuleLoad(hipModule_t* module, const char*) { return give(module, hipModule_t(&launches)); }
hipError_t hipModuleLoadData(hipModule_t* module, const void*) { return give(module, hipModule_t(&launches)); }
hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t, const char*) {
    return give(function, hipFunction_t(&launches));
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int, size_t) {
    return give(blocks, 1);
}

hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t stream) {
    ++launches;
    return give(&last_stream, stream);
}

// HIP's own versions of these two need a device.
static thread_local hipStream_t configured_stream;
hipError_t __hipPushCallConfiguration(dim3, dim3, size_t, hipStream_t stream) {
    return give(&configured_stream, stream);
}
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t* stream) {
    return give(stream, configured_stream);
}

hipError_t hipExtModuleLaunchKernel(hipFunction_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, size_t,
                                    hipStream_t stream, void**, void** extra, hipEvent_t, hipEvent_t, uint32_t) {
    const size_t size = *static_cast<size_t*>(extra[3]);
    if (last_arguments_size + size <= sizeof last_arguments) {  // a solution may launch several kernels
        memcpy(last_arguments + last_arguments_size, extra[1], size);
        last_arguments_size += size;
    }
    ++launches;
    return give(&last_stream, stream);
}
}
