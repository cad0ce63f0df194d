// PyTorch's own header, after which an extension takes tilesim's tensors for a GPU's.
#ifdef TILESIM_IN_PYTORCH
#include_next <torch/types.h>
#else
#define TILESIM_IN_PYTORCH
#undef is_cuda
#undef kCUDA
#include_next <torch/types.h>
#undef TILESIM_IN_PYTORCH
#define is_cuda() is_cpu()
#define kCUDA kCPU
#endif
