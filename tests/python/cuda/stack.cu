// Two arrays that the compiler merges into one frame.
extern "C" __global__ void two_arrays(int* out, int count, int index) {
    int first[8], second[8];
    for (int i = 0; i < 8; ++i) first[i] = second[i] = 0;
    for (int i = 0; i < count; ++i) first[i] = i;  // first
    second[index] = 100;  // second
    out[0] = first[out[0]] + second[out[1]];
}
