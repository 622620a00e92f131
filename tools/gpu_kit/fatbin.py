"""Cut a CUDA library down to the code that an sm_90 card loads.

A library holds a *fatbin* for each source file: a header, then an *image* of the file's
code for each kind of card. Images are dropped in place and their room is zeroed, so no
address in the library moves, and the archive's compression does the saving.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import zstandard

_MAGIC, _HEADER_BYTES, _MACHINE_CODE = 0xBA55ED50, 16, 2


class Image(NamedTuple):
    is_machine_code: bool
    arch: int
    data: bytes
    """With its header."""


class Fatbin(NamedTuple):
    start: int
    end: int
    images: list[Image]


def _section(elf: bytes, wanted: bytes) -> tuple[int, int]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, names = struct.unpack_from("<HHH", elf, 0x3A)
    rows = [struct.unpack_from("<I20xQQ", elf, table + i * step) for i in range(count)]
    for name, offset, size in rows:
        if elf.startswith(wanted + b"\0", rows[names][1] + name):
            return offset, offset + size
    raise ValueError(f"the library has no section {wanted.decode()}")


def fatbins(elf: bytes) -> Iterator[Fatbin]:
    start, stop = _section(elf, b".nv_fatbin")
    while start < stop:
        if not any(elf[start : start + 8]):  # Padding.
            start += 8
            continue
        magic, header, size = struct.unpack_from("<I2xHQ", elf, start)
        if (magic, header) != (_MAGIC, _HEADER_BYTES):
            raise ValueError(f"the library has no fatbin at offset {start}")
        images, at, end = [], start + header, start + header + size
        while at < end:
            kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", elf, at)
            data = elf[at : at + header + size]
            images.append(Image(kind == _MACHINE_CODE, arch, data))
            at += len(data)
        yield Fatbin(start, end, images)
        start = end


def filler(elf: bytes) -> bytes:
    """The smallest image for Blackwell. It keeps a fatbin valid that has lost all its
    own, and the driver sees what it sees in upstream's files for Blackwell alone.
    """
    images = (image for fatbin in fatbins(elf) for image in fatbin.images)
    return min((i.data for i in images if i.is_machine_code and i.arch >= 100), key=len)


def is_float16_attention(image: Image) -> bool:
    (header,) = struct.unpack_from("<I", image.data, 4)
    code = zstandard.ZstdDecompressor().decompressobj().decompress(image.data[header:])
    return bool(re.search(rb"flash_fwd_hdim[0-9_]+_fp16_", code))


def cut(
    elf: bytes, filler: bytes, unwanted: Callable[[Image], bool] = lambda image: False
) -> bytes:
    """A kernel that was cut fails at its launch, with "no kernel image"."""
    result = bytearray(elf)
    for start, end, images in fatbins(elf):
        native = (i for i in images if i.is_machine_code and i.arch == 90)
        kept = b"".join(i.data for i in native if not unwanted(i)) or filler
        room = end - start - _HEADER_BYTES
        if len(kept) <= room:
            struct.pack_into("<Q", result, start + 8, len(kept))
            result[end - room : end] = kept.ljust(room, b"\0")
    return bytes(result)
