"""Loads the cuDNN frontend on first use, and turns its NOT_SUPPORTED into a Refusal."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..._torch_private import current_stream
from ..plan import Refusal

_NOT_SUPPORTED = "CUDNN_STATUS_NOT_SUPPORTED"
_MAX_REASON_CHARACTERS = 200

# cuDNN loads most of itself on demand, so a broken install shows only once a graph needs the part.
_BROKEN_INSTALL = re.compile(
    r"\w*(SUBLIBRARY_(LOADING_FAILED|VERSION_MISMATCH|UNAVAILABLE)"
    r"|PREREQUISITE_MISSING|INCOMPATIBLE_CUDA)\w*"
)
_FAILURE = re.compile(
    r"CUDNN_STATUS_(INTERNAL_ERROR|ALLOC_FAILED|EXECUTION_FAILED|NOT_INITIALIZED)\w*|out of memory"
)
# The frontend's words for engines that were offered and then did not build, for whatever cause.
_FAILED_BUILD = re.compile(
    r"No valid execution plans built|No execution plans support|no plan in the list could be built"
)


@cache
def frontend() -> Any:
    try:
        cudnn = import_module("cudnn")
        cudnn.backend_version()  # opens the library itself
    except (ImportError, OSError, RuntimeError) as error:
        cuda = (torch.version.cuda or "13").partition(".")[0]
        raise Refusal(
            f"the cuDNN frontend or library is missing ({error}); "
            f"run `pip install nvidia-cudnn-frontend nvidia-cudnn-cu{cuda}`",
            about_machine=True,
        ) from error
    return cudnn


def raise_if_refusal(error: Exception) -> None:
    """Only the text tells cuDNN's verdict on a graph from a mishap, which must not be stored.

    The frontend raises its not-supported error for any failed build, and at execution the status
    arrives inside a plain RuntimeError.
    """
    text = str(error)
    is_named = _NOT_SUPPORTED in text
    is_declined = is_named or isinstance(error, frontend().cudnnGraphNotSupportedError)
    if found := _BROKEN_INSTALL.search(text) or (is_declined and _FAILURE.search(text)):
        status = found.group()
    elif not is_declined:
        return
    elif is_named or not _FAILED_BUILD.search(text):
        status = _NOT_SUPPORTED
    else:
        status = "its plan failed to build"
    raise Refusal(f"{status}: {cause_in(text)}", about_machine=status != _NOT_SUPPORTED) from error


def cause_in(text: str) -> str:
    """The gist of a message that lists every engine's objection."""
    reasons = [reason.strip() for reason in re.findall(r"Reason: *([^;\n]+)", text)]
    telling = [reason for reason in reasons if "finalize_internal()" not in reason]
    return " ".join((telling or reasons or [text])[0].split())[:_MAX_REASON_CHARACTERS]


class Handle:
    """One cuDNN handle for a device, lent to one thread at a time.

    A handle for each thread would be made by autograd's thread in mid-step, which a CUDA graph
    capture does not allow. cuDNN asks only that no two threads use a handle at once. Streams can
    share it, as they share torch's own: each call is ordered on the stream that was set for it, and
    brings its own workspace.
    """

    def __init__(self, index: int) -> None:
        cudnn = frontend()
        if not torch.cuda.is_available():
            raise Refusal("torch finds no CUDA GPU", about_machine=True)
        self._index = index
        self._lock = threading.RLock()
        with torch.cuda.device(index):
            try:
                self._handle = cudnn.create_handle()
            except RuntimeError as error:
                raise_if_refusal(error)
                raise

    @contextmanager
    def borrowed(self) -> Iterator[Any]:
        """The handle, on its device and on torch's current stream there."""
        with self._lock, torch.cuda.device(self._index):
            frontend().set_stream(self._handle, current_stream(self._index))
            try:
                yield self._handle
            except Refusal:
                raise
            except Exception as error:
                raise_if_refusal(error)
                raise


@cache
def handle_for(device: torch.device) -> Handle:
    return Handle(device.index or 0)
