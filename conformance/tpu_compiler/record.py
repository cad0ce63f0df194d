"""Asks the TPU compiler for its verdict on each kernel of a file, and appends it to another.

It needs `jax[tpu]==0.11.2`, in an environment of its own, and no TPU. libtpu looks for a cloud
metadata server when it starts, so this refuses to run unless the network namespace is empty:

    python generate.py 2026 1000 > kernels.jsonl
    export TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost
    JAX_PLATFORMS=cpu unshare -n python record.py kernels.jsonl verdicts.jsonl
"""

import functools
import json
import multiprocessing
import re
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

if any(name != "lo" for _, name in socket.if_nameindex()):
    sys.exit("run this under `unshare -n`: see the top of this file")

TOPOLOGIES = {
    "tpu-v4": "v4:2x2x1",
    "tpu-v5e": "v5e:2x2",
    "tpu-v5p": "v5p:2x2x1",
    "tpu-v6e": "v6e:2x2",
    "tpu-7x": "tpu7x:2x2x1",
}
PATIENCE_SECONDS = 120
PREAMBLE = re.compile(r"^[A-Z_]+: (Mosaic failed to compile TPU kernel[^:]*: )?")


def serve(pipe: Connection) -> None:
    """Answers each case with its verdict. Only this process imports JAX, and so libtpu."""
    import jax
    import kernels
    from jax.experimental import topologies

    @functools.cache
    def mesh(target: str) -> jax.sharding.Mesh:
        chips = topologies.get_topology_desc(TOPOLOGIES[target], "tpu").devices
        return jax.sharding.Mesh(chips[:1], ("chip",))

    def verdict(target: str, kernel: dict[str, Any]) -> dict[str, str]:
        on_chip = jax.NamedSharding(mesh(target), jax.P())
        with jax.set_mesh(mesh(target)):
            try:
                function, inputs = kernels.build(kernel)
                arrays = [x.update(sharding=on_chip) for x in inputs]
                lowered = jax.jit(function).trace(*arrays).lower()
            except Exception as error:
                return {"verdict": "jax", "message": summary(error)}
            try:
                lowered.compile()
            except Exception as error:
                return {"verdict": "refused", "message": summary(error)}
        return {"verdict": "accepted"}

    while True:
        pipe.send(verdict(*pipe.recv()))


def summary(error: Exception) -> str:
    return PREAMBLE.sub("", str(error)).partition("\n")[0][:300]


def main(source: str, destination: str) -> None:
    cases = [json.loads(line) for line in Path(source).read_text().splitlines()]
    with open(destination, "a", buffering=1) as verdicts:
        while cases:
            # Some kernels abort the compiler, so it runs in a process that can be replaced.
            ours, theirs = multiprocessing.Pipe()
            compiler = multiprocessing.Process(target=serve, args=(theirs,))
            compiler.start()
            theirs.close()
            answer: dict[str, str] = {}
            while cases and answer.get("verdict") != "crashed":
                case = cases.pop(0)
                ours.send((case["target"], case["kernel"]))
                try:
                    answer = ours.recv() if ours.poll(PATIENCE_SECONDS) else {"verdict": "crashed"}
                except EOFError:
                    answer = {"verdict": "crashed"}
                print(json.dumps(case | answer, separators=(",", ":")), file=verdicts)
            compiler.kill()
            compiler.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
