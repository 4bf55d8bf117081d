"""What every back end is compared with the reference on."""

import copy

import torch

from rnnlm.nn.layers import RECURRENT


def everything(layer, steps, rows, bf16=False):
    """Outputs, final states, and the gradients that both of those send back."""
    torch.manual_seed(1)
    spec, device = layer.spec, layer.weights[0].device
    x = torch.randn(steps, rows, spec.input_dim).to(device).requires_grad_()
    state = torch.randn(len(spec.state_widths), rows, spec.hidden_dim).to(device).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        y, final = layer(x, state.unbind())
    loss = sum((part * torch.randn(part.shape).to(device)).sum() for part in (y, *final))
    return [t.cpu() for t in (y, *final, *torch.autograd.grad(loss, [x, state, *layer.weights]))]


def assert_near(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).abs().max() <= tolerance * max(theirs.abs().max().item(), 1)


def pair(kind, *arguments):
    torch.manual_seed(0)
    tuned = RECURRENT[kind](*arguments)
    plain = copy.deepcopy(tuned)
    plain.backend = "reference"
    return tuned, plain
