"""Stock's GPU norms copy a transposed or sliced input, which a program may then change."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import cudnnfuse

from ..test_slices import as_stock_reads, sliced
from ..twins import CHANNELS, Net, Twins, assert_ran_on, patterns, sample


def of_tokens(n, x, read):
    return n.linear(n.a(read(x.transpose(1, 2))).relu().transpose(1, 2))


def of_a_slice(n, x, read):
    return n.a(read(x)).relu()


def then_changed(call, make):
    def step(x):
        input = make(x)
        return call(input), input.mul_(2)

    return step


def plans_of(body, make, x, by_the_caller, **settings):
    """The norm reads `make(x)`, or a view of that, which is changed before backward."""

    def program(read):
        if by_the_caller:
            return lambda n, x: body(n, x, read)
        return lambda n, x: then_changed(lambda input: body(n, input, read), make)(x)

    def caller(call):
        return then_changed(call, make) if by_the_caller else call

    linear = nn.Linear(CHANNELS, CHANNELS)
    model = Net(program(lambda input: input), x.dim(), settings=settings, linear=linear)
    reference = copy.deepcopy(model.to(x.device))
    reference.body = program(as_stock_reads)
    twins = Twins(model, lambda net: caller(cudnnfuse.fuse(net)), reference)
    twins.stock.forward = caller(twins.stock.forward)
    plans = twins.check(x)
    assert_ran_on(x.device.type, plans)
    return plans


@pytest.mark.parametrize("by_the_caller", [False, True])
def test_a_transposed_sequence_may_change(device, by_the_caller):
    x = torch.randn(4, 6, CHANNELS, device=device)
    assert patterns(plans_of(of_tokens, torch.sin, x, by_the_caller)) == {"bn+relu": 1}


@pytest.mark.parametrize("by_the_caller", [False, True])
def test_a_slice_may_change_under_a_cumulative_average(device, by_the_caller):
    plans = plans_of(of_a_slice, sliced, sample(device=device), by_the_caller, momentum=None)
    assert patterns(plans) == {"bn+relu": 1}


def test_a_cumulative_average_of_a_transposed_sequence_is_left_to_torch(device):
    def body(n, x):
        return n.a(n.b(x).relu().transpose(1, 2))

    twins = Twins(Net(body, 3, settings={"momentum": None}).to(device))
    x = torch.randn(4, CHANNELS, CHANNELS, device=device)
    assert patterns(twins.check(x)) == {"bn+relu": 1}
    assert twins.model(x).stride() == twins.stock(x.double()).stride()


@pytest.fixture
def one_shared_rank(monkeypatch):
    def gather(gathered, message, group):
        gathered.copy_(message)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    for module in ("cudnnfuse._api.modules", "cudnnfuse._rewrite.capture.norms"):
        monkeypatch.setattr(f"{module}.process_group", lambda bn: dist.group.WORLD)
    monkeypatch.setattr(dist, "all_gather_single", gather, raising=False)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("view", "is_alone"),
    [(sliced, False), (sliced, True), (lambda x: x.sin().flatten(2), False)],
    ids=["slice", "slice alone", "sequence"],
)
def test_a_synchronised_norm_makes_them_contiguous(device, one_shared_rank, view, is_alone):
    norm = nn.SyncBatchNorm(CHANNELS).to(device)
    model = cudnnfuse.fuse(norm if is_alone else nn.Sequential(norm, nn.ReLU()))
    x = sample(device=device).requires_grad_()
    with cudnnfuse.record() as plans:
        output = model(input := view(x))
    assert_ran_on(device, plans)
    assert output.is_contiguous()
    input.mul_(2)
    exact = nn.functional.batch_norm(view(x.double()).contiguous(), None, None, training=True)
    exact, seed = exact if is_alone else exact.relu(), torch.randn_like(output)
    torch.testing.assert_close(output, exact.float())
    grads = (torch.autograd.grad(y, x, seed.to(y)) for y in (output, exact))
    torch.testing.assert_close(*grads)


ODD_IMAGES = {
    "swapped sides": lambda x: x.contiguous().transpose(2, 3),
    "expanded": lambda x: x[:1].expand_as(x),
    "spectrogram": lambda x: x[..., 0].transpose(1, 2).contiguous()[:, None].transpose(1, 3),
    "one image": lambda x: x[0].unsqueeze(0),
}


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("view", ODD_IMAGES)
def test_images_whose_result_s_strides_depend_on_the_kernel_are_left_to_torch(
    device, view, momentum
):
    """On a GPU torch's own kernel allocates a tensor like the input, and cuDNN's another."""

    def body(n, x):
        return n.b(x).relu(), n.a(ODD_IMAGES[view](x))

    twins, x = Twins(Net(body, settings={"momentum": momentum}).to(device)), sample(device=device)
    assert patterns(twins.check(x)) == {"bn+relu": 1}
    assert twins.model(x)[1].stride() == twins.stock(x.double())[1].stride()
