"""`tilesim nvcc`, and the programs that `tilesim exec` must turn down."""

import ctypes
import pathlib
import subprocess
import sys

import pytest
from cuda_commands import tilesim

from tilesim._cuda import toolkit

PROGRAM = """
#include <cstdio>
#ifndef __CUDA_ARCH__
#define ARCHITECTURE 0
#else
#define ARCHITECTURE __CUDA_ARCH__
#endif
__global__ void show() { printf("%d %d\\n", VALUE, ARCHITECTURE); }
int main() { show<<<1, 1>>>(); return cudaDeviceSynchronize(); }
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "a project").mkdir()
    (folder / "show.cu").write_text(PROGRAM)
    return folder


def nvcc(folder, *flags, target="h100"):
    return tilesim("nvcc", "--target", target, "-DVALUE=7", "show.cu", *flags, cwd=folder)


def plain_nvcc(folder, *flags):
    compiler = toolkit.installed() / "bin/nvcc"
    subprocess.run([compiler, "-DVALUE=7", "show.cu", *flags], cwd=folder, check=True)


def execute(folder, program="./a.out", target="h100"):
    return tilesim("exec", "--target", target, *program.split(), cwd=folder)


def test_the_target_decides_the_architecture_and_the_other_flags_pass(folder):
    flags = "-arch sm_80 -gencode=arch=compute_75,code=sm_75 -cudart static -Xfatbin -compress-all"
    assert nvcc(folder, *flags.split(), "-Xcompiler", "-O2", target="B200").returncode == 0
    assert execute(folder, "env ./a.out", "b200").stdout == "7 1000\n"
    wrong = execute(folder, target="h100")
    assert wrong.returncode == 2 and "PTX is for sm_100a, which h100 does not run" in wrong.stderr


def test_cmake_takes_it_as_its_compiler_and_links_objects(folder):
    (folder / "more.cu").write_text("__global__ void unused() {}")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(show CXX CUDA)\n"
        "find_package(CUDAToolkit REQUIRED)\nadd_executable(show show.cu more.cu)\n"
        "set_target_properties(show PROPERTIES CUDA_SEPARABLE_COMPILATION ON)\n"
        "target_compile_definitions(show PRIVATE VALUE=8)\n"
        "target_link_libraries(show CUDA::cudart_static CUDA::cuda_driver)\n"
    )
    compiler = tilesim("nvcc", "--target", "h100", "--print-path").stdout.strip()
    cmake, ninja = (pathlib.Path(sys.executable).with_name(name) for name in ("cmake", "ninja"))
    settings = [f"-DCMAKE_CUDA_COMPILER={compiler}", f"-DCMAKE_MAKE_PROGRAM={ninja}", "-GNinja"]
    subprocess.run([cmake, "-B", "build", *settings], cwd=folder, check=True)
    subprocess.run([cmake, "--build", "build"], cwd=folder, check=True)
    assert execute(folder, "build/show").stdout == "8 900\n"


def test_a_static_runtime_is_told_the_flags(folder):
    plain_nvcc(folder)
    for command, status in ("./a.out", 2), ("env ./a.out", 3):
        done = execute(folder, command)
        assert done.returncode == status and "static CUDA runtime" in done.stderr
    assert "-cudart shared --no-compress" in execute(folder).stderr


def test_machine_code_alone_is_told_the_flags(folder):
    library = f"-L{toolkit.home('h100') / 'lib'}"
    plain_nvcc(folder, "-cudart", "shared", library, "-gencode", "arch=compute_90,code=sm_90")
    done = execute(folder)
    assert done.returncode == 2 and "no readable PTX" in done.stderr
    assert "-gencode arch=compute_90a,code=compute_90a" in done.stderr


@pytest.mark.parametrize(
    ("library", "function", "words"),
    [
        ("libcublas.so.13", "cublasCreate_v2", "needs cuBLAS"),
        ("libcuda.so.1", "cuModuleLoad", "needs the driver library, for cuModuleLoad"),
        ("libcudart.so.12", "cudaMalloc", "only the runtime of CUDA 13"),
    ],
)
def test_a_program_is_told_what_it_needs(folder, library, function, words):
    (folder / "library.c").write_text(f"void {function}(void) {{}}")
    (folder / "main.c").write_text(f"void {function}(void);\nint main() {{ {function}(); }}")
    for command in f"library.c -shared -Wl,-soname,{library} -o library.so", "main.c library.so":
        subprocess.run(["gcc", *command.split()], cwd=folder, check=True)
    done = execute(folder)
    assert done.returncode in (2, 3) and words in done.stderr


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("nvcc --target h100 show.cu -lcublas", 3, "needs libcublas"),
        ("nvcc show.cu", 2, "name the GPU"),
        ("nvcc --target tpu-v5e show.cu", 2, "run on a GPU"),
        ("exec --target h100 ./missing", 2, "./missing is not a program"),
        ("exec --target h1000 true", 2, "h1000"),
        ("exec --target h100 true", 0, "NO KERNEL WAS LAUNCHED"),
        ("exec --target h100 false", 1, "NO KERNEL WAS LAUNCHED"),
    ],
)
def test_usage(folder, command, status, words):
    done = tilesim(*command.split(), cwd=folder)
    assert done.returncode == status and words in done.stderr


def test_every_function_of_the_runtime_is_exported_and_errors_have_its_words():
    real = toolkit.installed() / "lib/libcudart.so.13"
    listed = subprocess.check_output(["nm", "-D", "--defined-only", "-j", real], text=True)
    names = {name.partition("@")[0] for name in listed.split() if not name.startswith("lib")}
    ours, theirs = ctypes.CDLL(toolkit.STAND_IN), ctypes.CDLL(real)
    assert len(names) > 400 and [name for name in names if not hasattr(ours, name)] == []
    for name in ("cudaGetErrorName", "cudaGetErrorString"):
        functions = ours[name], theirs[name]
        for function in functions:
            function.restype = ctypes.c_char_p
        assert [*map(functions[0], range(1000))] == [*map(functions[1], range(1000))]
