"""Checks a layer's output and gradients against stock torch in fp32."""

import copy

import torch


def results_of(output, modules, inputs, grad):
    """The output, then the gradients of the inputs and of the parameters."""
    leaves = [tensor for tensor in (*inputs, *modules.parameters()) if tensor.requires_grad]
    return output.detach(), *torch.autograd.grad(output, leaves, grad)


class Expectation:
    """The results of a layer that ends in an activation, for the random incoming gradient `grad`.

    `preactivation(modules, *inputs)` is the layer up to that in stock torch. A result may be
    off by twice the dtype's epsilon times its largest value.
    """

    def __init__(self, modules, inputs, preactivation, activation=torch.relu):
        epsilon = torch.finfo(inputs[0].dtype).eps
        self._tolerance = 2 * epsilon
        modules = copy.deepcopy(modules).float()
        wide = [tensor.detach().float().requires_grad_(tensor.requires_grad) for tensor in inputs]
        value = preactivation(modules, *wide)
        # The mean makes the batch's terms in the gradient count. Next to the ReLU's kink, peers
        # that round in between may fairly open another gate, so no gradient arrives there.
        # In a network it has the input's layout, which stock's group norm does not keep.
        like = inputs[0] if inputs[0].shape == value.shape else value
        self.grad = torch.empty_like(like, dtype=inputs[0].dtype).normal_(0.5)
        self.grad.mul_(value.detach().abs() > 8 * epsilon)
        self._expected = results_of(activation(value), modules, wide, self.grad.float())

    def check(self, results):
        for index, (actual, expected) in enumerate(zip(results, self._expected, strict=True)):
            error = (actual - expected).abs_().max() / expected.abs().max()
            if not error <= self._tolerance:
                name = f"gradient {index}" if index else "the output"
                raise AssertionError(f"{name} is off by {float(error):.2g} of its largest value")
