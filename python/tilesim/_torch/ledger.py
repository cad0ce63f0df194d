"""How much of a GPU's memory its storages take, counted as PyTorch's caching allocator counts."""

import collections
import dataclasses
import re
import weakref
from typing import Any

import torch

from tilesim._device import Device

_ENTRY = "_tilesim_entry"
# `kMinBlockSize`, `kSmallSize` and `kSmallBuffer` of PyTorch's allocator.
_BLOCK, _LARGEST_SMALL, _SEGMENT = 512, 1 << 20, 2 << 20
_POOLS = ("all", "small_pool", "large_pool")
_SAME = {"active": "allocation", "active_bytes": "allocated_bytes"}
_KINDS = ("allocation", "allocated_bytes", "requested_bytes", "reserved_bytes", "segment", *_SAME)
_ALWAYS_ZERO = ("inactive_split", "inactive_split_bytes")

_ledgers: weakref.WeakKeyDictionary[Device, dict[int, "Ledger"]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Statistic:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.peak = max(self.peak, self.current)
        self.allocated += max(amount, 0)
        self.freed += max(-amount, 0)


class _Entry:
    """An attribute of a storage, which dies with it."""

    def __init__(self, ledger: "Ledger", storage: Any) -> None:
        self.ledger, self.size, self._storage = ledger, 0, weakref.ref(storage)

    def update(self) -> None:
        storage = self._storage()
        self._resize(0 if storage is None else storage.nbytes())

    def _resize(self, size: int) -> None:
        if size != self.size:
            self.ledger.count(self.size, -1)
            self.ledger.count(size, 1)
            self.size = size

    def __del__(self) -> None:
        self._resize(0)


class Ledger:
    """Nothing fragments: what is reserved is the most that was allocated since `release`."""

    def __init__(self, gpu: int, capacity: int) -> None:
        self.fraction = 1.0
        """Of the capacity, that the program allows itself."""
        self._gpu, self._capacity, self._failures = gpu, capacity, 0
        self._entries: weakref.WeakValueDictionary[int, _Entry] = weakref.WeakValueDictionary()
        self._table = {(k, pool): _Statistic() for k in _KINDS + _ALWAYS_ZERO for pool in _POOLS}

    def enter(self, storage: Any) -> _Entry:
        if storage.nbytes() > self._room():
            self._update()
            self.check_room(storage.nbytes())
        entry = _Entry(self, storage)
        self._entries[id(entry)] = entry
        return entry

    def check_room(self, size: int) -> None:
        if size > self._room():
            self._failures += 1
            # The words are PyTorch's.
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {_spelt(size)}. GPU {self._gpu} has a "
                f"total capacity of {_spelt(self._capacity)} of which {_spelt(self._room())} "
                "is free."
            ) from None

    def explain(self, error: RuntimeError) -> None:
        """If the host's allocator failed where the GPU's would have too, raises the GPU's error."""
        if asked := re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error)):
            self.check_room(int(asked[1]))
            error.add_note("The GPU would have room for it, but tilesim keeps it on this machine.")

    def count(self, size: int, sign: int) -> None:
        if size:
            pool = "small_pool" if size <= _LARGEST_SMALL else "large_pool"
            self._add(pool, allocation=sign, requested_bytes=sign * size)
            self._add(pool, allocated_bytes=sign * _round_up(size, _BLOCK))
            if (lack := self._unreserved(pool)) > 0:
                self._add(pool, reserved_bytes=lack, segment=lack // _SEGMENT)

    def release(self) -> None:
        self._update()
        for pool in _POOLS[1:]:
            lack = self._unreserved(pool)
            self._add(pool, reserved_bytes=lack, segment=lack // _SEGMENT)

    def free_and_total(self) -> tuple[int, int]:
        self._update()
        return max(self._capacity - self._table["reserved_bytes", "all"].current, 0), self._capacity

    def reset_peaks(self) -> None:
        self._update()
        for statistic in self._table.values():
            statistic.peak = statistic.current

    def reset_totals(self) -> None:
        self._update()
        self._failures = 0
        for statistic in self._table.values():
            statistic.allocated = statistic.freed = 0

    def statistics(self) -> dict[str, Any]:
        self._update()
        nested: dict[str, Any] = collections.defaultdict(dict)
        for kind, pool in self._table:
            nested[kind][pool] = dict(vars(self._table[_SAME.get(kind, kind), pool]))
        return {
            **nested,
            "num_ooms": self._failures,
            "num_alloc_retries": 0,
            "num_sync_all_streams": 0,
            "num_device_alloc": nested["segment"]["all"]["allocated"],
            "num_device_free": nested["segment"]["all"]["freed"],
            "max_split_size": -1,
            "oversize_allocations": vars(_Statistic()),
            "oversize_segments": vars(_Statistic()),
        }

    def _update(self) -> None:
        """Storages can be resized."""
        # A list made in one step, since other threads allocate meanwhile.
        for reference in self._entries.valuerefs():
            if (entry := reference()) is not None:
                entry.update()

    def _room(self) -> int:
        allowed = int(self.fraction * self._capacity)
        return max(allowed - self._table["allocated_bytes", "all"].current, 0)

    def _unreserved(self, pool: str) -> int:
        needed = _round_up(self._table["allocated_bytes", pool].current, _SEGMENT)
        return needed - self._table["reserved_bytes", pool].current

    def _add(self, pool: str, **amounts: int) -> None:
        for kind, amount in amounts.items():
            self._table[kind, pool].add(amount)
            self._table[kind, "all"].add(amount)


def ledger_of(device: Device, gpu: int) -> Ledger:
    ledgers = _ledgers.setdefault(device, {})
    if gpu not in ledgers:
        ledgers[gpu] = Ledger(device.gpus.checked(gpu), device.target.device["memory_bytes"])
    return ledgers[gpu]


def follow(storage: Any, ledger: Ledger | None) -> None:
    """`None` stands for the host."""
    entry = getattr(storage, _ENTRY, None)
    if ledger is not (entry and entry.ledger):
        setattr(storage, _ENTRY, entry := ledger and ledger.enter(storage))
    if entry is not None:
        entry.update()


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _spelt(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 1 << shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} bytes"
