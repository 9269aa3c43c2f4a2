"""The zip archive that may follow a model's flatbuffer, with its label files and vocabularies."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib

from litejit.graph import limits

_END_RECORD = b"PK\x05\x06"
_END_RECORD_REACH = 22 + 0xFFFF  # the record and the longest comment after it
_DIRECTORY_REACH = 2**20  # room for the entries of some ten thousand files
_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OverflowError, RuntimeError, ValueError)


def find(data: memoryview) -> bytes:
    """The archive at the end of a file. The model does not need it, so a damaged one counts as none."""
    if _END_RECORD not in bytes(data[-_END_RECORD_REACH:]):
        return b""
    tail = data[-_DIRECTORY_REACH:]  # offsets then count from its start, and the model is not copied
    try:
        with zipfile.ZipFile(io.BytesIO(tail)) as archive:
            start = len(data) - len(tail) + min(member.header_offset for member in archive.infolist())
    except _DAMAGE:
        return b""
    return bytes(data[start:]) if start >= 0 else b""


def unpack(attachments: bytes) -> dict[str, bytes]:
    """The archive's files by name."""
    if not attachments:
        return {}
    try:
        with zipfile.ZipFile(io.BytesIO(attachments)) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > limits.MAX_ATTACHED_BYTES:
                raise ValueError(f"they exceed the limit of {limits.MAX_ATTACHED_BYTES:,} bytes")
            # zipfile puts no bound on the output of the other methods.
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise ValueError("they are neither stored nor deflated")
            return {member.filename: archive.open(member).read(member.file_size) for member in members}
    except _DAMAGE as error:
        raise ValueError(f"the files packed in the model cannot be read: {error}") from error


def append(model: bytes, attachments: bytes) -> bytes:
    """Packs the files anew, since TFLite's libraries want them uncompressed and placed from the file's start."""
    if not attachments:
        return model
    file = io.BytesIO(model)
    file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file, "w") as archive:
        for name, contents in unpack(attachments).items():
            archive.writestr(zipfile.ZipInfo(name), contents)
    return file.getvalue()
