"""Pins what the rewrite and the routing assume about names private to torch."""

import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cudnnfuse import _torch_private as private
from cudnnfuse._rewrite import dynamo

from .test_checkpoints import SELECTIVE
from .twins import Net, block, sample


def captured(function, *inputs):
    modules = []

    def keeping(module, _):
        modules.append(module)
        return module

    torch.compile(function, backend=keeping)(*inputs)
    return modules


def test_exporting_is_told_from_compiling():
    class Probe(nn.Module):
        def forward(self, x):
            return x + int(private.is_exporting())

    x = torch.zeros(())
    assert Probe()(x) == torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    for strict in (False, True):
        assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1


def test_dispatch_modes_and_global_hooks_are_seen():
    assert not private.has_dispatch_mode()
    assert not private.has_global_hooks()
    with FlopCounterMode(display=False):
        assert private.has_dispatch_mode()
        assert private.has_global_hooks()


def test_a_direct_function_is_entered_straight_from_the_engine():
    callers = []

    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            callers.append(inspect.stack()[1].function)
            return 2 * grad

    x = torch.ones((), requires_grad=True)
    private.direct_apply(Doubles)(x).backward()
    assert (x.grad, callers) == (2, ["_engine_run_backward"])


def test_the_list_operations_work_in_place(device):
    wide, narrow = (torch.ones(3, device=device, dtype=t) for t in (torch.float32, torch.bfloat16))
    private.scale_each([wide], 3)
    private.add_to_each([wide], [torch.ones_like(wide)], alpha=2)
    private.copy_each([narrow], [wide])
    assert narrow.tolist() == [5, 5, 5]


def test_a_group_is_found_by_its_name():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        group = torch.distributed.group.WORLD
        assert private.group_named(group.group_name) is group
    finally:
        torch.distributed.destroy_process_group()


def test_the_override_replaces_the_call_alone():
    model, x = nn.ReLU(), torch.tensor(-1.0)
    assert dynamo.call_override(model) is None
    setattr(model, dynamo.CALL_OVERRIDE, torch.abs)
    assert (model(x), dynamo.hooks_and_forward(model)(x)) == (1, 0)


def test_all_modules_finds_what_torch_does():
    model = nn.Sequential(Net(block), nn.ReLU())
    assert set(dynamo.all_modules(model)) == set(model.modules())


def test_examples_show_aliases_and_callers():
    net = Net(lambda n, x: (n.conv(x), x.relu_(), x[0]))
    (module,) = captured(net, sample())
    fresh, in_place, view = module.graph.output_node().args[0]
    x = dynamo.example(in_place.args[0])
    assert dynamo.stands_for_plain_tensor(x)
    assert not dynamo.stands_for_plain_tensor(sample())
    shares = [
        dynamo.storage_id(dynamo.example(node)) == dynamo.storage_id(x)
        for node in (fresh, in_place, view)
    ]
    assert shares == [False, True, True]
    assert dynamo.calling_module_id(fresh) == id(net.conv)
    assert dynamo.file_of_graph_break(module) is None


def test_mutating_operators_are_known():
    aten = torch.ops.aten
    targets = aten.add_.Tensor, aten.add_, torch.ops.higher_order.cond, aten.add.Tensor, torch.add
    assert list(map(dynamo.may_hide_writes, targets)) == [True, True, True, False, False]


def test_a_checkpoint_arrives_as_one_node():
    def selective(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=SELECTIVE)

    (module,) = captured(selective, sample())
    (node,) = filter(dynamo.is_checkpoint, module.graph.nodes)
    assert dynamo.checkpoint_context_fn(getattr(module, node.args[0].target)).args == SELECTIVE.args


def test_a_graph_break_names_its_file():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y

    assert dynamo.file_of_graph_break(captured(broken, sample())[0]) == inspect.getfile(broken)


def test_symbolic_tracing_is_seen():
    seen = []
    torch.fx.symbolic_trace(lambda x: seen.append(dynamo.is_fx_symbolic_tracing()))
    assert (seen, dynamo.is_fx_symbolic_tracing()) == ([True], False)


@pytest.mark.gpu
def test_the_bare_cuda_functions_match_the_public_ones():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        index = private.current_device()
        assert index == torch.cuda.current_device()
        assert private.current_stream(index) == stream.cuda_stream
        tensor = private.empty_on_gpu((2, 3), (1, 2), torch.float16)
        assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.float16)
        assert tensor.device == torch.device("cuda", index)
        before = torch.cuda.memory_allocated()
        address = private.allocate_bytes(4096, stream.cuda_stream)
        assert torch.cuda.memory_allocated() >= before + 4096
        private.free_bytes(address)
        assert torch.cuda.memory_allocated() <= before


def test_our_own_mode_is_no_dispatch_mode_to_the_ops():
    class Watches(dynamo.DispatchMode, private.OwnMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(private.current_own_mode()))
    with dynamo.under_dispatch_modes([own := Watches()]):
        assert private.is_ordinary_call() and not private.has_dispatch_mode()
        x.sum().backward()
        with FlopCounterMode(display=False):
            assert private.has_dispatch_mode() and private.current_own_mode() is None
    assert seen == [own]


def test_below_autograd_nothing_is_cast_tracked_or_counted():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16), private.below_autograd():
        product, view = x @ x.mul_(2), x[0]
    assert (product.dtype, product.grad_fn, view._base, x._version) == (x.dtype, None, None, 0)


def test_a_new_fake_mode_draws_no_numbers_and_reads_no_values():
    state = torch.get_rng_state()
    with dynamo.new_fake_mode():
        drawn = torch.rand(2)
        with pytest.raises(RuntimeError):
            drawn.nonzero()
    assert torch.equal(torch.get_rng_state(), state)
