"""Checks the framing of MPEG's two containers, as FFmpeg passes over bad bytes in silence."""

import os
from typing import BinaryIO

_MOST_CHECKED = 2**24  # Bytes.
_SYNC_BYTE = 0x47
# Where a transport packet has its sync byte, and its length: plain, in M2TS, and with parity.
_TRANSPORT_LAYOUTS = ((0, 188), (4, 192), (0, 204))
_START_CODE, _END_OF_PROGRAM, _PACK_HEADER = b"\0\0\1", 0xB9, 0xBA


def is_whole_between(file: BinaryIO, start: int, end: int, is_transport: bool) -> bool:
    """Return whether well-formed packets lead from the place of one to that of a later one."""
    content = os.pread(file.fileno(), min(end - start, _MOST_CHECKED), start)
    if is_transport:
        return any(set(content[at::length]) == {_SYNC_BYTE} for at, length in _TRANSPORT_LAYOUTS)
    place = 0
    while place < len(content):
        header = content[place : place + 14].ljust(14, b"\0")
        if not header.startswith(_START_CODE):
            return False
        place += _length_in_a_program(header)
    return True


def _length_in_a_program(header: bytes) -> int:
    if header[3] == _END_OF_PROGRAM:
        return 4
    if header[3] == _PACK_HEADER:
        is_mpeg2 = header[4] >> 6 == 1
        return 14 + (header[13] & 0b111) if is_mpeg2 else 12
    return 6 + int.from_bytes(header[4:6])
