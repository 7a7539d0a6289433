"""Recognises what a failed download leaves in place of a model or its data."""

from graph.errors import ModelError

HEAD_BYTES = 256


def refuse_pointer(label: str, data: bytes) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{label} is a Git LFS pointer, not a model: fetch the file with `git lfs pull`")


def refuse_impostor(label: str, data: bytes) -> None:
    """`data` is the file, or its first `HEAD_BYTES`."""
    text = data[:HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not data:
        raise ModelError(f"{label} is empty")
    refuse_pointer(label, data)
    if text.startswith((b"<!doctype", b"<html", b"<head>", b"<!-- ")):
        raise ModelError(f"{label} is an HTML page, not a model: download the raw file")
    if data.startswith(b"PK\x03\x04"):
        raise ModelError(f"{label} is a zip archive, such as a PyTorch checkpoint, not a model")
