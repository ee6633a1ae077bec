"""If rewriting raises, the graph goes back to what Dynamo captured, and runs as that."""

import copy
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule

_CAPTURED = "cudnnfuse_captured_graphs"
_FAILURE = "cudnnfuse_failure"

_reported: set[str] = set()


def keep_copies(modules: Sequence[GraphModule]) -> None:
    """Copy the graphs of a module, which comes first, and of its checkpointed blocks."""
    modules[0].meta[_CAPTURED] = [(each, copy.deepcopy(each.graph)) for each in modules]


def captured_graphs(module: GraphModule) -> list[tuple[GraphModule, Graph]]:
    """Each module with its copy. Empty once rewriting has ended or failed."""
    return list(module.meta.get(_CAPTURED, ()))


def drop_copies(module: GraphModule) -> None:
    """The copies refer to the example inputs, which a compiled function must not keep alive."""
    module.meta.pop(_CAPTURED, None)


@contextmanager
def on_error(module: GraphModule) -> Iterator[None]:
    """Catch an error in the block, put the copied graphs back, and record the failure."""
    try:
        yield
    except Exception as error:
        for each, graph in module.meta.pop(_CAPTURED, ()):
            each.graph = graph
        module.meta[_FAILURE] = _described(error)


def failure(module: GraphModule) -> str:
    """What the rewriting of this module raised, and where. Empty if it raised nothing."""
    return str(module.meta.get(_FAILURE, ""))


def _described(error: Exception) -> str:
    folder = Path(__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)][-1]
    place = f"{Path(last.filename).relative_to(folder).as_posix()}:{last.lineno}"
    message = str(error).partition("\n")[0]
    return f"{type(error).__name__} at {place}: {message}"


def warn_once(failure: str) -> None:
    """Under a filter that makes the warning an error, every call raises."""
    if failure not in _reported:
        warnings.warn(
            f"cudnnfuse could not rewrite a region, which runs as stock torch ({failure}). "
            f"This is a bug in cudnnfuse. Please report it, with this message, the model and "
            f"the version of torch ({torch.__version__}).",
            stacklevel=1,
        )
        _reported.add(failure)
