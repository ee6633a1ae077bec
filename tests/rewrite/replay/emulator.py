"""CUDA graphs on the CPU: a capture notes the operators, and a replay reruns them in place.

That checks the bookkeeping around replay. Streams, the allocator and kernels need the real thing.
"""

import contextlib
import threading
import weakref
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cudnnfuse._kernels import copies
from cudnnfuse._rewrite.replay import (
    allocator,
    capture_memory,
    cuts,
    graphs,
    memory,
    obstacles,
    pool,
    saved,
    signature,
)
from cudnnfuse._rewrite.replay.allocator import address_of, non_owning
from cudnnfuse._rewrite.replay.inputs import StaticInputs
from cudnnfuse._runtime import side_stream

CAPACITY = 1 << 40


class Memory:
    """What captures have allocated. The program gets storages that only point into it."""

    def __init__(self):
        self.backing = {}  # by address
        self.owners = weakref.WeakValueDictionary()

    def allocate(self, tensor, operands):
        if not tensor.is_cpu or not tensor.numel() or address_of(tensor) in operands:
            return tensor
        alias = non_owning(tensor)
        self.backing[address_of(tensor)] = tensor.untyped_storage()
        self.owners[address_of(tensor)] = alias.untyped_storage()
        return alias

    def blocks(self, streams):
        return [allocator.Block(0, address, 0, False, True, False) for address in list(self.owners)]

    def disown(self, storage):
        if self.owners.get(storage.data_ptr()) is storage:
            del self.owners[storage.data_ptr()]

    def adopt(self, reservation):
        vars(reservation).setdefault("backing", []).append(self.backing)
        self.backing = {}
        return True


def written_by(op, args, kwargs):
    if op is torch.ops.aten.native_batch_norm.default:  # Its schema hides that it moves statistics.
        return args[3:5]
    return tree_leaves((kwargs or {}).get("out", args[0])) if op._schema.is_mutable else ()


class EmulatedGraph(TorchDispatchMode):
    def __init__(self, memory):
        super().__init__()
        self.memory, self.steps, self.overwritten, self.reused = memory, [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "linalg_check_errors" in str(op):
            raise RuntimeError("operation not permitted when stream is capturing")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_meta = any(each.is_meta for each in tensors) or "meta" in str(
            (kwargs or {}).get("device")
        )
        if op.overloadpacket is torch.ops.aten.set_ or is_meta:
            return op(*args, **kwargs or {})
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in str(op):
            raise RuntimeError("the generator is not in capture mode")
        targets = [each for each in written_by(op, args, kwargs) if isinstance(each, torch.Tensor)]
        self.overwritten += [(non_owning(target), target.clone()) for target in targets]
        result = op(*args, **kwargs or {})
        is_cast = op.overloadpacket is torch.ops.aten.to and result is not args[0]
        if is_cast or not op.is_view:  # in inference mode `to` comes whole, as if it were a view
            operands = set(map(address_of, tensors))
            result = tree_map_only(
                torch.Tensor, lambda x: self.memory.allocate(x, operands), result
            )
            step = args, kwargs or {}, () if op._schema.is_mutable else result
            self.steps.append((op, *tree_map_only(torch.Tensor, self._as_a_graph_holds, step)))
        return result

    def _as_a_graph_holds(self, tensor):
        return non_owning(tensor) if address_of(tensor) in self.memory.backing else tensor.detach()

    def undo_writes(self):
        """The capture's own memory stays as it is, since capturing backward computes on it."""
        with torch.inference_mode():
            while self.overwritten:
                target, values = self.overwritten.pop()
                if address_of(target) not in self.memory.backing:
                    target.copy_(values)

    @torch.inference_mode()
    @torch.autocast("cpu", enabled=False)
    def __call__(self):
        for op, args, kwargs, results in self.steps:
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.data, args)
            fresh = tree_leaves(op(*args, **kwargs))
            for result, values in zip(tree_leaves(results), fresh, strict=False):
                if isinstance(result, torch.Tensor):
                    result.data.copy_(values)
        for storage in self.reused:
            storage.fill_(0xFF)  # NaN in every float type


class Driver(threading.local):
    graph = latest = None

    def __init__(self, memory):
        self.memory = memory

    def begin(self, stream):
        self.graph = EmulatedGraph(self.memory).__enter__()
        self.latest = weakref.ref(self.graph)

    def end(self, stream):
        graph, self.graph = self.graph, None
        if graph:
            graph.__exit__(None, None, None)
            graph.undo_writes()
        return graph


def spoiling(donated, driver):
    """A backward graph overwrites all the memory that was donated to it."""

    @contextlib.contextmanager
    def wrapper(self, addresses, outputs):
        with donated(self, addresses, outputs):
            yield
        freed = addresses - set(driver.memory.owners)
        driver.latest().reused = [driver.memory.backing[address] for address in freed]

    return wrapper


def spoiling_arguments(donated, driver):
    """A forward graph overwrites the copy of each argument that it has freed."""

    @contextlib.contextmanager
    def wrapper(self):
        donors = [at for at in self.buffers if not self.leaves[at].requires_grad]
        with torch.inference_mode(False):
            for at in donors:
                self.leaves[at].data = self.buffers[at].data = driver.memory.allocate(
                    self.buffers[at], ()
                )
        with donated(self):
            yield
        freed = {address_of(self.buffers[at]) for at in donors} - {0, *driver.memory.owners}
        driver.latest().reused = [driver.memory.backing[address] for address in freed]

    return wrapper


def install(monkeypatch):
    def nothing(*args, **kwargs):
        return contextlib.nullcontext()

    def empty(shape, strides, dtype):
        assert type(shape) is type(strides) is tuple  # the real one takes nothing else
        return torch.empty_strided(shape, strides, dtype=dtype)

    class Event:
        def __init__(self, enable_timing=False):
            pass

        record = synchronize = nothing

        def query(self):
            return False

        def elapsed_time(self, end):
            return 0.0

    methods = dict.fromkeys(("synchronize", "wait_event", "wait_stream"), nothing)
    stream = SimpleNamespace(cuda_stream=0, record_event=Event, query=lambda: False, **methods)
    driver = Driver(captured := Memory())
    modes = torch._C._len_torch_dispatch_stack
    replacements = {
        torch.cuda: {
            "stream": nothing,
            "ExternalStream": lambda handle, device: stream,
            "current_stream": lambda device: stream,
            "Event": Event,
            "empty_cache": nothing,
            "is_current_stream_capturing": lambda: False,
        },
        torch.cuda.device: {"__init__": lambda self, device: vars(self).update(idx=-1)},
        torch._C: {"_len_torch_dispatch_stack": lambda: 0 if driver.graph else modes()},
        allocator: {
            "is_native": lambda: True,
            "blocks": captured.blocks,
            "counters": lambda device: allocator.Counters(0, 0, 0, 0, 0, 0, True),
        },
        graphs: {
            "begin_capture": driver.begin,
            "end_capture": driver.end,
            "abandon_capture": driver.end,
            "current_stream": lambda index: 0,
        },
        capture_memory: {
            "disown": captured.disown,
            "_check_allocator": nothing,
            "_create_cublas_workspaces": nothing,
        },
        pool: {"_pools": {}, "new_stream": nothing, "current_stream": lambda index: 0},
        pool.Pool: {
            "reserve_free_blocks": lambda self, reservation, _: captured.adopt(reservation)
        },
        saved.SavedTensors: {"donated": spoiling(saved.SavedTensors.donated, driver)},
        StaticInputs: {"donated": spoiling_arguments(StaticInputs.donated, driver)},
        copies: {"empty_on_gpu": empty},
        side_stream: {"current_stream": lambda index: 0},
        signature: {"current_stream": lambda index: 0},
        cuts: {"is_nvidia": lambda device: True},
        obstacles: {"is_nvidia": lambda device: True},
        memory: {"capacity": lambda device: CAPACITY},
    }
    for owner, values in replacements.items():
        for name, value in values.items():
            monkeypatch.setattr(owner, name, value)
