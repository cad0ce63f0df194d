#include <tilesim_torch_cuda.h>
