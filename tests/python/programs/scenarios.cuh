// A program runs the scenario that its first argument names. With a second, it runs the faulty twin.
#include <cstdio>
#include <cstdlib>
#include <cuda_runtime.h>
#include <map>
#include <string>
#include <vector>

#define EXPECT(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(9)))
#define OK(call) EXPECT((call) == cudaSuccess)
#define SCENARIO(name)                                  \
    void name(bool faulty);                             \
    static auto name##_entry = scenarios[#name] = name; \
    void name(bool faulty)

static std::map<std::string, void (*)(bool)> scenarios;

template <class T> T *upload(const std::vector<T> &values) {
    T *memory;
    OK(cudaMalloc(&memory, values.size() * sizeof(T)));
    OK(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return memory;
}

// A failed kernel's error ends the program here, and with status 0.
template <class T> std::vector<T> download(const T *memory, size_t count) {
    std::vector<T> values(count);
    if (auto error = cudaMemcpy(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost))
        puts(cudaGetErrorName(error)), exit(0);
    return values;
}

int main(int count, char **arguments) {
    scenarios.at(arguments[1])(count > 2);
    puts(cudaGetErrorName(cudaDeviceSynchronize()));
}
