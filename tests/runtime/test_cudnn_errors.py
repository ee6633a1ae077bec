"""Which of cuDNN's errors hand a call over, which are stored, and how its handle is shared."""

import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from cudnnfuse._planning import Settings, clear_plans, prepare
from cudnnfuse._runtime import Refusal, store
from cudnnfuse._runtime.cudnn import engines, frontend
from tests.support.fakes import problem


class Declined(Exception):
    """Stands for the frontend's cudnnGraphNotSupportedError."""


@pytest.fixture
def library(monkeypatch):
    """A frontend whose handle notes its stream. Each thread is on a stream of its own."""
    library = SimpleNamespace(
        cudnnGraphNotSupportedError=Declined,
        create_handle=SimpleNamespace,
        set_stream=lambda handle, stream: setattr(handle, "stream", stream),
        knob_type=SimpleNamespace(__members__={}),
    )
    for module in (frontend, engines):
        monkeypatch.setattr(module, "frontend", lambda: library)
    monkeypatch.setattr(frontend, "current_stream", lambda index: threading.get_ident())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return library


UNBUILT = "[cudnn_frontend] Error: No valid execution plans built."
UNLOADED = "CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED"
REFUSED = "CUDNN_STATUS_NOT_SUPPORTED"


@pytest.mark.parametrize(
    ("error", "cause", "is_stored"),
    [
        (Declined("No valid engine configs for ConvFwd_"), REFUSED, True),
        (Declined(f"{UNBUILT} {REFUSED}_SHAPE"), REFUSED, True),
        (RuntimeError(f"execute failed with code: {REFUSED}"), REFUSED, True),
        (Declined(UNBUILT), "failed to build", False),
        (Declined("no plan in the list could be built:\n  [0] eng1"), "failed to build", False),
        (Declined(f"{REFUSED}\nCUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED"), "COMPIL", False),
        (Declined("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "ALLOCATION", False),
        (Declined(f"No valid engine configs: {UNLOADED}"), UNLOADED, False),
        (RuntimeError(f"cudnnFinalize failed with code: {UNLOADED}"), UNLOADED, False),
        (RuntimeError("CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH"), "VERSION_MISMATCH", False),
        (RuntimeError(f"{REFUSED}_SUBLIBRARY_UNAVAILABLE"), "UNAVAILABLE", False),
        (Refusal(f"{REFUSED} on this machine", about_machine=True), "this machine", False),
    ],
    ids=str,
)
def test_the_kernel_takes_over_and_only_a_verdict_is_stored(
    library, fake, monkeypatch, error, cause, is_stored
):
    attempts = []

    def failing(problem, options):
        attempts.append(problem)
        with frontend.Handle(0).borrowed():
            raise error

    monkeypatch.setattr(fake.cudnn, "forward", failing)
    for _ in range(2):
        clear_plans()
        info = prepare(problem(), Settings("cudnn")).info
        assert info.backend == "cuda"
        assert cause in info.reason
    assert len(attempts) == (1 if is_stored else 2)


def test_a_warm_up_is_complete_though_a_build_failed(library, fake, monkeypatch):
    def unbuilt(problem, options):
        store.check_may_build(str(problem))
        with frontend.Handle(0).borrowed():
            raise Declined(UNBUILT)

    monkeypatch.setattr(fake.cudnn, "forward", unbuilt)
    warmed = prepare(problem(), Settings("cudnn")).info
    clear_plans()
    monkeypatch.setenv("CUDNNFUSE_ON_MISS", "error")
    plan = prepare(problem(), Settings("cudnn"))
    assert (plan.info.backend, plan.info.reason, plan.from_disk) == ("cuda", warmed.reason, True)
    with pytest.raises(store.CacheMiss):
        prepare(problem(shape=(5, 8)), Settings("cudnn"))


@pytest.mark.parametrize("text", ["CUDNN_STATUS_INTERNAL_ERROR", "CUDA out of memory"])
def test_other_errors_are_raised(library, text):
    with pytest.raises(RuntimeError, match=text), frontend.Handle(0).borrowed():
        raise RuntimeError(text)


def unloadable(*arguments):
    raise RuntimeError(UNLOADED)


def test_a_sub_library_may_fail_for_the_handle_or_for_a_tuned_engine(library):
    library.create_handle = unloadable
    graph = SimpleNamespace(create_execution_plan=unloadable)
    for attempt in (lambda: frontend.Handle(0), lambda: engines._select(graph, {"engine": 0})):
        with pytest.raises(Refusal, match=UNLOADED) as caught:
            attempt()
        assert caught.value.about_machine


def test_a_borrowed_handle_stays_on_its_borrowers_stream(library):
    shared, stayed = frontend.Handle(0), []

    def borrow():
        for _ in range(5):
            with shared.borrowed() as handle:
                time.sleep(0.001)
                stayed.append(handle.stream == threading.get_ident())

    threads = [threading.Thread(target=borrow) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert stayed == [True] * 20
