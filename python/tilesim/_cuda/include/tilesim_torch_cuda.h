// What extensions use of PyTorch's CUDA headers, whose own code would ask for a driver.
// PyTorch's work runs in program order here, so every stream of its is the default one.
#pragma once
#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <cuda_runtime_api.h>

#define C10_CUDA_CHECK(call)                                                       \
    do {                                                                           \
        const cudaError_t status = (call);                                         \
        TORCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status)); \
    } while (0)
#define AT_CUDA_CHECK(call) C10_CUDA_CHECK(call)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())

// The namespace keeps these apart from the symbols of PyTorch's libraries.
namespace c10::cuda {
inline namespace tilesim {

struct CUDAStream {
    cudaStream_t stream() const { return nullptr; }
    operator cudaStream_t() const { return stream(); }
    void synchronize() const { C10_CUDA_CHECK(cudaStreamSynchronize(stream())); }
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }

// Every GPU reaches every tensor.
struct CUDAGuard {
    template <class... Any> explicit CUDAGuard(Any &&...) {}
};
using OptionalCUDAGuard = CUDAGuard;
using CUDAStreamGuard = CUDAGuard;

inline cudaDeviceProp *getDeviceProperties(DeviceIndex) {
    static thread_local cudaDeviceProp properties;
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, 0));
    return &properties;
}

inline cudaDeviceProp *getCurrentDeviceProperties() { return getDeviceProperties(0); }

} // namespace tilesim
} // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
}
