"""CUDA graphs on the CPU: a capture notes the operators, and a replay reruns them in place.

That checks the bookkeeping around replay. Streams, pools and kernels need the real thing.
"""

import contextlib
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cudnnfuse._rewrite.replay import graphs, lending, memory, obstacles, replayer
from cudnnfuse._runtime import batches

CAPACITY = 1 << 40


class EmulatedGraph(TorchDispatchMode):
    capturing = 0

    def __init__(self):
        super().__init__()
        self.steps, self.overwritten, self.reused = [], [], []

    def begin(self, pool):
        vars(pool).setdefault("first", weakref.ref(self))
        EmulatedGraph.latest = weakref.ref(self)
        self.random_state = torch.get_rng_state()
        EmulatedGraph.capturing += 1
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "linalg_check_errors" in str(op):
            raise RuntimeError("operation not permitted when stream is capturing")
        if op.overloadpacket is torch.ops.aten.set_:
            return op(*args, **kwargs or {})
        if op._schema.is_mutable:
            targets = [each for each in tree_leaves(args[0]) if isinstance(each, torch.Tensor)]
            self.overwritten += [(target.detach(), target.clone()) for target in targets]
        result = op(*args, **kwargs or {})
        is_cast = op.overloadpacket is torch.ops.aten.to and result is not args[0]
        if is_cast or not op.is_view:  # in inference mode `to` comes whole, as if it were a view
            step = args, kwargs or {}, () if op._schema.is_mutable else result
            self.steps.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, step)))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        EmulatedGraph.capturing -= 1
        torch.set_rng_state(self.random_state)
        own = self.blocks()  # stay as they are, since capturing backward computes on them
        while self.overwritten:
            target, values = self.overwritten.pop()
            if lending.address_of(target) not in own:
                target.data.copy_(values)

    def blocks(self):
        results = tree_leaves([step[-1] for step in self.steps])
        storages = [each.untyped_storage() for each in results if isinstance(each, torch.Tensor)]
        return {storage.data_ptr(): storage.nbytes() for storage in storages}

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for op, args, kwargs, results in self.steps:
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.data, args)
            fresh = tree_leaves(op(*args, **kwargs))
            for result, values in zip(tree_leaves(results), fresh, strict=False):
                if isinstance(result, torch.Tensor):
                    result.data.copy_(values)
        for storage in self.reused:
            storage.fill_(0xFF)  # NaN in every float type


def snapshot(pool):
    blocks = pool.first().blocks().items()
    return [{"blocks": [{"address": at, "size": size, "state": "active"} for at, size in blocks]}]


def spoiling(given_up):
    """A backward graph overwrites all the memory that was lent to it."""

    @contextlib.contextmanager
    def wrapper(self, loan, outputs):
        before = {saved: saved.tensor for saved in self._all}
        with given_up(self, loan, outputs):
            yield
        kept = {lending.address_of(old) for saved, old in before.items() if saved.tensor is old}
        reused = [owner() for address, owner in loan._owners.items() if address not in kept]
        EmulatedGraph.latest().reused = reused

    return wrapper


def install(monkeypatch):
    def nothing(*args, **kwargs):
        return contextlib.nullcontext()

    def empty(shape, strides, dtype):
        assert type(shape) is type(strides) is tuple  # the real one takes nothing else
        return torch.empty_strided(shape, strides, dtype=dtype)

    def event(enable_timing):
        return SimpleNamespace(record=nothing, synchronize=nothing, elapsed_time=lambda end: 0.0)

    monkeypatch.setattr(torch.cuda, "stream", nothing)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch.cuda, "memory_snapshot", snapshot)
    monkeypatch.setattr(lending.SavedTensors, "given_up", spoiling(lending.SavedTensors.given_up))
    methods = "synchronize", "record_event", "wait_event", "wait_stream"
    stream = SimpleNamespace(**dict.fromkeys(methods, nothing))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "empty_cache", nothing)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    modes = torch._C._len_torch_dispatch_stack
    monkeypatch.setattr(
        torch._C, "_len_torch_dispatch_stack", lambda: 0 if EmulatedGraph.capturing else modes()
    )
    monkeypatch.setattr(graphs, "_begin", lambda graph, pool: graph.native.begin(pool))
    monkeypatch.setattr(graphs, "new_stream", nothing)
    monkeypatch.setattr(batches, "empty_on_gpu", empty)
    monkeypatch.setattr(replayer, "current_stream", lambda index: 0)
    monkeypatch.setattr(obstacles, "_has_graphs", lambda device: True)
    monkeypatch.setattr(memory, "allocated", lambda device: 0)
    monkeypatch.setattr(memory, "_capacity", lambda device: CAPACITY)
