"""Writes the table of error texts: python cuda/errors.py LIBCUDART > cuda/src/api/errors.tsv"""

import ctypes
import sys


def main(path: str) -> None:
    library = ctypes.CDLL(path)
    library.cudaGetErrorName.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
    print(
        "# The words of NVIDIA's CUDA runtime, which programs print and match. See ../../errors.py."
    )
    for code in (*range(1000), 10000):
        name, text = library.cudaGetErrorName(code), library.cudaGetErrorString(code)
        if name.startswith(b"cuda"):
            print(code, name.decode(), text.decode(), sep="\t")


if __name__ == "__main__":
    main(sys.argv[1])
