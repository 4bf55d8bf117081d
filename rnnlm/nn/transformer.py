"""A GPT-2-style decoder block, to compare the cells with. It runs on PyTorch on every device."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rnnlm.nn.reference import Result, Tensors
from rnnlm.nn.stateful import Stateful

_DEVIATION = 0.02


class Transformer(Stateful):
    """Each token attends to itself and the `context` tokens before it, however the text is cut.

    The state is their keys and values, and a 1 for each of those places that is filled. Positions
    are rotary, since GPT-2's learned ones would mean nothing in a window that slides.
    """

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=_DEVIATION)
            else:
                nn.init.constant_(parameter, float(name.endswith("gain")))

    def forward(self, x: Tensor, state: Tensors | None = None, state_only: bool = False) -> Result:
        state, weights = self._checked_state(tuple(x.shape), state), self.weights
        with self._swapping(weights):
            return self._block(x, state, weights)

    def _block(self, x: Tensor, state: Tensors, weights: Tensors) -> Result:
        gain, shift, w_qkv, b_qkv, w_out, b_out, mlp_gain, mlp_shift, *mlp = weights
        steps, rows, width = x.shape
        heads, context = self.spec.heads, self.spec.context

        new = functional.linear(functional.layer_norm(x, [width], gain, shift), w_qkv, b_qkv)
        queries, *keys_and_values = new.view(steps, rows, 3, heads, -1).permute(2, 1, 3, 0, 4)
        keys, values = (
            torch.cat([old.view(rows, heads, context, -1).to(part.dtype), part], 2)
            for old, part in zip(state, keys_and_values, strict=False)
        )
        filled = functional.pad(state[2], (0, steps), value=1)

        places = torch.arange(context + steps, device=x.device)
        distance = places[context:, None] - places
        visible = (distance >= 0) & (distance <= context) & (filled[:, None, None] > 0)
        attended = functional.scaled_dot_product_attention(
            _rotate(queries, places[context:]), _rotate(keys, places), values, visible
        )
        x = x + functional.linear(attended.permute(2, 0, 1, 3).flatten(2), w_out, b_out)

        wide = functional.linear(functional.layer_norm(x, [width], mlp_gain, mlp_shift), *mlp[:2])
        x = x + functional.linear(functional.gelu(wide), *mlp[2:])
        recent = (part[:, :, steps:].flatten(1).to(x.dtype) for part in (keys, values))
        return x, (*recent, filled[:, steps:])


def _rotate(vectors: Tensor, places: Tensor) -> Tensor:
    half = vectors.shape[-1] // 2
    angles = places[:, None] * 10_000 ** (-torch.arange(half, device=places.device) / half)
    cos, sin = angles.cos().to(vectors.dtype), angles.sin().to(vectors.dtype)
    first, second = vectors.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
