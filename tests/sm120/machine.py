"""Run the compiled kernels' PTX on the CPU, with a model of each instruction.

It shows wrong layouts, stray accesses, and deadlocks or early reads in the pipeline. It
cannot show what ptxas or a real card does.
"""

import ctypes
import random
import struct
import subprocess
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from tests.sm120 import ptx

E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()


def to_float(bits):
    return struct.unpack("f", struct.pack("I", bits))[0]


def to_bits(number):
    return struct.unpack("I", bytes(ctypes.c_float(number)))[0]


def round_pair(kind, high, low):
    dtype = torch.float16 if kind == "f16x2" else torch.bfloat16
    pair = torch.tensor([to_float(low), to_float(high)], dtype=dtype)
    return pair.view(torch.uint32).item()


def _mma(lanes):
    """Lane 4g + t holds rows g and g + 8 of A and C, and column g of B."""
    a, b, c = (np.array([lane[i] for lane in lanes], np.uint32) for i in range(3))
    a = E4M3[a.view(np.uint8)].reshape(8, 4, 2, 2, 4)  # g, t, K's half, row's half, i
    b = E4M3[b.view(np.uint8)].reshape(8, 4, 2, 4)
    d = a.transpose(3, 0, 1, 2, 4).reshape(16, 32) @ b.reshape(8, 32).T
    [(a_exponent, b_exponent)] = {lane[3:] for lane in lanes}
    d = d * 2.0 ** (a_exponent - 127 + b_exponent - 127)
    d = d.reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(32, 4)
    return (d + c.view(np.float32)).astype(np.float32).view(np.uint32).tolist()


@dataclass
class Barrier:
    count: int
    pending: int
    num_bytes: int = 0
    phase: int = 0

    def update(self, arrivals, num_bytes):
        self.pending -= arrivals
        self.num_bytes += num_bytes
        assert self.pending >= 0
        if self.pending == self.num_bytes == 0:
            self.pending, self.phase = self.count, self.phase ^ 1


class Block:
    """One thread block's memory and synchronisation."""

    SHARED_BASE = 1024
    NUM_THREADS = 384

    def __init__(self, params, readable, writable):
        self.params, self.readable, self.writable = params, readable, writable
        # All NaN, as E4M3 and as float32.
        self.shared = np.full(self.SHARED_BASE + 101376, 0xFF, np.uint8)
        self.barriers, self.meetings = {}, {}
        self.in_flight = deque()
        self.num_events = 0

    def run(self, threads, seed):
        """Warps and copies advance in a seeded, uneven order."""
        chance = random.Random(seed)
        warps = [threads[first : first + 32] for first in range(0, len(threads), 32)]
        num_idle_rounds = 0
        while warps:
            before = self.num_events
            for warp in chance.sample(warps, (len(warps) + 1) // 2):
                warp[:] = [thread for thread in warp if next(thread, 0) is None]
            warps = [warp for warp in warps if warp]
            for _ in range(min(len(self.in_flight), chance.randrange(40))):
                self.in_flight.popleft()()
                self.num_events += 1
            num_idle_rounds = (num_idle_rounds + 1) * (self.num_events == before)
            assert num_idle_rounds < 100, "deadlock"
        assert not self.in_flight, "the block ended with copies in flight"

    def _meet(self, key, count, tid, value, combine):
        values, results = self.meetings.setdefault(key, ({}, {}))
        values[tid] = value
        if len(values) == count:
            del self.meetings[key]
            order = sorted(values)
            results.update(zip(order, combine([values[t] for t in order]), strict=True))
            self.num_events += 1
        while not results:
            yield
        return results[tid]

    def _in_warp(self, tid, value, combine):
        return self._meet(("warp", tid // 32), 32, tid, value, combine)

    def barrier(self, tid, name, count=NUM_THREADS):
        return self._meet(name, count, tid, None, list)

    def shuffle(self, tid, value, lane, clamp, mask):
        return self._in_warp(tid, value, lambda values: [(values[lane], True)] * 32)

    def elect(self, tid, mask):
        return self._in_warp(tid, None, lambda _: [(0, i == 0) for i in range(32)])

    def load_matrices(self, tid, address):
        def load(addresses):
            starts = np.array(addresses)
            assert not (starts % 16).any()
            rows = self.shared.view(np.uint32).reshape(-1, 4)[starts // 16]
            return rows.reshape(4, 32).T.tolist()

        return self._in_warp(tid, address, load)

    def multiply(self, tid, a, b, c, a_scale, a_selector, b_scale, b_selector):
        assert a_selector == b_selector == (0, 0)
        return self._in_warp(tid, (a, b, c, a_scale & 255, b_scale & 255), _mma)

    def init_barrier(self, address, count):
        self.barriers[address] = Barrier(count, count)

    def arrive(self, address, expected_bytes=0):
        self.barriers[address].update(1, expected_bytes)

    def wait(self, tid, address, parity, time_limit=None):
        while self.barriers[address].phase == parity:
            yield
        return True

    def arrive_after_copies(self, address):
        self.in_flight.append(lambda: self.arrive(address))

    def _read(self, address, size):
        assert any(address in r and address + size <= r.stop for r in self.readable)
        return np.frombuffer(ctypes.string_at(address, size), np.uint8)

    def load(self, address, size, count, shared):
        end = address + size * count
        data = self.shared[address:end] if shared else self._read(address, size * count)
        return data.view(f"u{size}").tolist()

    def store(self, address, bits):
        assert address in self.writable, "a stray or misaligned store"
        ctypes.c_uint32.from_address(address).value = bits

    def copy(self, target, source, size, num_read=None):
        data = np.zeros(size, np.uint8)
        if num_read := size if num_read is None else num_read:
            data[:num_read] = self._read(source, num_read)
        self.in_flight.append(lambda: np.copyto(self.shared[target:][:size], data))

    def copy_tile(self, target, source, barrier, cache_hint):
        descriptor, (column, top, batch) = source
        base, width, height, stride, box = self.load(descriptor, 8, 5, False)
        assert (target % 1024, batch) == (0, 0)
        assert column + 128 <= width
        tile = np.zeros((box, 128), np.uint8)
        for row in range(min(box, height - top)):
            tile[row] = self._read(base + (top + row) * stride + column, 128)
        places = target + np.arange(tile.size)

        def land():
            # The 128-byte swizzle: a row's 16-byte chunks are permuted by its number.
            self.shared[places ^ (places >> 3 & 0x70)] = tile.ravel()
            self.barriers[barrier].update(0, -tile.size)

        self.in_flight.append(land)


def _extent(address, itemsize, shape, strides):
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return range(address, address + (last + 1) * itemsize)


class Machine:
    """Stands in for `Library`. Few blocks, so that each takes several tiles."""

    def __init__(self, ptx_text, host_check, num_blocks=2):
        self.host_check, self.num_blocks = host_check, num_blocks
        self.kernels = {}
        for entry in ptx_text.split(".entry ")[1:]:
            scope = {f.__name__: f for f in (to_float, to_bits, round_pair)}
            exec(ptx.translate(entry[: entry.rindex("}")]), scope)
            tile_rows = int(entry.partition("AtomELi")[2].partition("E")[0])
            self.kernels[tile_rows] = scope["thread"]

    def launch(self, p, tile_rows, device):
        command = [self.host_check, str(tile_rows)]
        done = subprocess.run(command, input=bytes(p), capture_output=True, check=True)
        params = ctypes.create_string_buffer(done.stdout)
        depth, height = p.k // 128, -(-p.n // 128)
        readable = [
            _extent(ctypes.addressof(params), 1, [len(done.stdout)], [1]),
            _extent(p.a, 1, (p.m, p.k), (p.a_stride, 1)),
            _extent(p.b, 1, (p.num_groups * p.n, p.k), (p.b_stride, 1)),
            _extent(p.a_scales, 4, (p.m, depth), p.a_scale_strides),
            _extent(p.b_scales, 4, (p.num_groups, height, depth), p.b_scale_strides),
            _extent(p.offsets, 4, [p.num_groups + 1], [1]) if p.offsets else range(0),
        ]
        writable = _extent(p.out, 2, (p.m, p.n), (p.out_stride, 1))[::4]
        for index in range(self.num_blocks):
            block = Block(ctypes.addressof(params), readable, writable)
            threads = [
                self.kernels[tile_rows](block, tid, index, self.num_blocks)
                for tid in range(Block.NUM_THREADS)
            ]
            with np.errstate(all="ignore"):
                block.run(threads, seed=index)
