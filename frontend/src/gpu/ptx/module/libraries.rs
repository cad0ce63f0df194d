//! Tells the files of Triton's and CUDA's own libraries from the user's.
//!
//! It goes by the files' own names, since a user's folder may be called anything, and NVRTC names
//! its headers without one. A file that is missed here costs only one more line in a chain of calls.

const TRITON: [&str; 4] = ["core.py", "math.py", "random.py", "standard.py"];
const TRITON_FOLDERS: [&str; 2] =
    ["/triton/language/extra/", "/triton/experimental/gluon/language/"];

/// Without `.h` or `.hpp`.
const TOOLKIT: &str = "cooperative_groups cuda_awbarrier cuda_awbarrier_helpers cuda_awbarrier_primitives \
    cuda_bf16 cuda_fp16 cuda_fp4 cuda_fp6 cuda_fp8 cuda_pipeline cuda_pipeline_helpers cuda_pipeline_primitives \
    cuda_runtime cuComplex curand_kernel curand_normal curand_philox4x32_x curand_uniform device_atomic_functions \
    device_double_functions device_functions math_functions vector_functions";
/// What follows `include/` or `include/cccl/`.
const TOOLKIT_PATHS: [&str; 8] = [
    "cooperative_groups/details/",
    "crt/mma.h",
    "cub/block/",
    "cub/thread/",
    "cub/util_",
    "cub/warp/",
    "cuda/__",
    "cuda/std/",
];

pub(super) fn is_library(path: &str) -> bool {
    let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
    if name.ends_with(".py") {
        return (folder.ends_with("/triton/language") && TRITON.contains(&name))
            || TRITON_FOLDERS.iter().any(|it| path.contains(it));
    }
    let stem = name.strip_suffix(".h").or(name.strip_suffix(".hpp")).unwrap_or_default();
    let is_intrinsics = stem.starts_with("sm_")
        && ["_intrinsics", "_atomic_functions", "_rt"].iter().any(|it| stem.ends_with(it));
    let included = path.rsplit_once("/include/").map_or("", |it| it.1);
    let included = included.strip_prefix("cccl/").unwrap_or(included);
    is_intrinsics
        || ["__nv", "__clang_cuda"].iter().any(|it| stem.starts_with(it))
        || TOOLKIT.split_whitespace().any(|it| it == stem)
        || TOOLKIT_PATHS.iter().any(|it| included.starts_with(it))
        // Such as `<cuda/barrier>`.
        || (included.starts_with("cuda/") && !name.contains('.'))
}

#[cfg(test)]
mod tests {
    use super::is_library;

    #[test]
    fn a_folders_name_does_not_make_a_library() {
        for path in [
            "/usr/local/cuda/bin/../targets/x86_64-linux/include/sm_30_intrinsics.hpp",
            "/site-packages/nvidia/cu13/include/cuda_fp16.hpp",
            "/usr/local/cuda/include/cccl/cuda/__ptx/instructions/generated/fence.h",
            "/usr/local/cuda/include/cuda/barrier",
            "/usr/local/cuda/include/crt/mma.hpp",
            "__nv_nvrtc_builtin_header.h",
            "/site-packages/triton/language/standard.py",
        ] {
            assert!(is_library(path), "{path}");
        }
        for path in [
            "projects/cuda-kernels/include/gemm.hpp",
            "/home/nvidia/cuda/include/gemm.h",
            "/project/include/cuda/gemm.cuh",
            "/project/include/cuda_utils.h",
            "/project/include/crt/gemm.h",
            "/project/include/cccl/gemm.h",
            "/cutlass/include/cute/arch/mma.hpp",
            "sm_90_gemm.h",
            "/project/triton/experimental/attention.py",
            "/project/triton/language/model.py",
        ] {
            assert!(!is_library(path), "{path}");
        }
    }
}
