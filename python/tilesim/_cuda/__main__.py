"""Where the `tilesim` command hands `nvcc` and `exec` over."""

import sys

from tilesim._cuda import nvcc
from tilesim._cuda.toolkit import Refusal
from tilesim._status import Status


def main(verb: str, arguments: list[str]) -> int:
    try:
        if sys.platform != "linux":
            raise Refusal(Status.UNSUPPORTED, "CUDA programs need Linux")
        if verb == "exec":
            from tilesim._cuda import program

            return program.main(arguments)
        return nvcc.main(arguments, is_guest=verb == "guest-nvcc")
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        return refusal.status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
