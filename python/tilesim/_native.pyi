from collections.abc import Buffer, Sequence
from typing import final

class Failure(Exception): ...

@final
class Interrupt:
    def request(self) -> None: ...
    def is_requested(self) -> bool: ...

@final
class Options:
    def __new__(
        cls,
        checks: str,
        strict: bool,
        ignore: Sequence[tuple[str, str, int]],
        seed: int,
        resident_clusters: int | None,
    ) -> Options: ...

@final
class Kernel:
    def __new__(cls, launch: str) -> Kernel: ...
    def check(self, options: Options) -> None: ...
    def run(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        options: Options,
        interrupt: Interrupt,
        device: int | None,
    ) -> str: ...
    def absence(self, present: Sequence[int], options: Options) -> str: ...

def check(config: str) -> str: ...
def main() -> int: ...
def describe_target(name: str) -> str: ...
def is_known_dtype(name: str) -> bool: ...
def product(
    is_blackwell: bool,
    dtype: str,
    operands: Sequence[Buffer],
    row_bytes: int,
    out: Buffer,
    interrupt: Interrupt,
) -> None: ...
