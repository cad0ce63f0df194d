// The kernel may start before its input has arrived: nothing orders the two streams.
#include <cstdio>

__global__ void square(float *x) { x[threadIdx.x] *= x[threadIdx.x]; }

int main() {
    float host[4] = {1, 2, 3, 4}, *x;
    cudaStream_t copies, kernels;
    cudaStreamCreate(&copies);
    cudaStreamCreate(&kernels);
    cudaMalloc(&x, sizeof(host));

    cudaMemcpyAsync(x, host, sizeof(host), cudaMemcpyHostToDevice, copies);
    square<<<1, 4, 0, kernels>>>(x);

    cudaMemcpy(host, x, sizeof(host), cudaMemcpyDeviceToHost);
    printf("%g\n", host[3]);
}
