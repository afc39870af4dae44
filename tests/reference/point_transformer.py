"""Point Transformer V3 in training mode, on dense volumes and dense attention, in float64."""

import torch
from torch.nn import functional

from .attention import allowed_pairs, dense_attention


class NaiveNetwork:
    """Its first call draws the weights, and leaves them in `state` under Pointcept's keys."""

    def __init__(self, in_channels, classes, **options):
        self.classes, self.state = classes, {}
        self.options = {"pre_norm": True, "qk_scale": None, **options}

    def draw(self, key, *shape, mean=0):
        key = key if key.startswith("seg_head") else f"backbone.{key}"
        values = (
            torch.randn(shape, dtype=torch.float64) / (torch.Size(shape[1:]).numel() + 8) ** 0.5
        )
        return self.state.setdefault(key, (mean + values).requires_grad_())

    def linear(self, key, x, outputs):
        return x @ self.draw(f"{key}.weight", outputs, x.shape[1]).T + self.draw(
            f"{key}.bias", outputs
        )

    def norm(self, key, x, dim=1, eps=1e-5):
        unit = (x - x.mean(dim, True)) / (x.var(dim, False, True) + eps).sqrt()
        return unit * self.draw(f"{key}.weight", x.shape[1], mean=1) + self.draw(
            f"{key}.bias", x.shape[1]
        )

    def activate(self, key, x):
        for name in ("running_mean", "running_var"):
            self.draw(f"{key}.{name}", x.shape[1], mean=2)
        self.state[f"backbone.{key}.num_batches_tracked"] = torch.tensor(0)
        return functional.gelu(self.norm(key, x, 0, 1e-3))

    def conv(self, key, x, coords, outputs, size):
        weight = self.draw(f"{key}.weight", outputs, size, size, size, x.shape[1])
        volume = x.new_zeros(*(coords.amax(0) + 1), x.shape[1]).index_put(tuple(coords.T), x)
        out = functional.conv3d(volume.movedim(4, 1), weight.movedim(4, 1), padding=size // 2)
        return out.movedim(1, 4)[tuple(coords.T)]

    def block(self, key, x, context, coords, heads, curve):
        width, first = x.shape[1], self.options["pre_norm"]
        y = self.conv(f"{key}.cpe.0", context, coords, width, 3) + self.draw(
            f"{key}.cpe.0.bias", width
        )
        x = x + self.norm(f"{key}.cpe.2", self.linear(f"{key}.cpe.1", y, width))

        def attend(x):
            qkv, allowed = (
                self.linear(f"{key}.attn.qkv", x, 3 * width),
                allowed_pairs(coords, **curve),
            )
            out = dense_attention(qkv, heads, allowed, self.options["qk_scale"])
            return self.linear(f"{key}.attn.proj", out, width)

        def mlp(x):
            hidden = functional.gelu(self.linear(f"{key}.mlp.0.fc1", x, 4 * width))
            return self.linear(f"{key}.mlp.0.fc2", hidden, width)

        for norm, branch in ((f"{key}.norm1.0", attend), (f"{key}.norm2.0", mlp)):
            x = x + branch(self.norm(norm, x)) if first else self.norm(norm, x + branch(x))
        return x

    def blocks(self, side, level, x, context, coords, depth):
        options = self.options
        patch = options["enc_patch_size" if options["enc_depths"][level] else "dec_patch_size"][
            level
        ]
        for i in range(options[f"{side}_depths"][level]):
            curve = {
                "patch": patch,
                "order": options["order"][i % len(options["order"])],
                "depth": depth,
            }
            key, heads = f"{side}.{side}{level}.block{i}", options[f"{side}_num_head"][level]
            x = context = self.block(key, x, context, coords, heads, curve)
        return x

    def __call__(self, x, coords):
        widths, depth = self.options["enc_channels"], int(coords[:, 1:].max() + 1).bit_length()
        x = self.activate(
            "embedding.stem.norm", self.conv("embedding.stem.conv", x, coords, widths[0], 5)
        )
        x, skips = self.blocks("enc", 0, x, x, coords, depth), []
        for level, step in enumerate(self.options["stride"], 1):
            coarse, parents = (coords // torch.tensor([1, step, step, step])).unique(
                dim=0, return_inverse=True
            )
            skips.append((x, coords, depth, parents))
            x = self.linear(f"enc.enc{level}.down.proj", x, widths[level])
            x = torch.stack([x[parents == row].amax(0) for row in range(len(coarse))])
            x = self.activate(f"enc.enc{level}.down.norm.0", x)
            coords, depth = coarse, depth - step.bit_length() + 1
            x = self.blocks("enc", level, x, x, coords, depth)
        for level, (skip, coords, depth, parents) in reversed(list(enumerate(skips))):
            key, width = f"dec.dec{level}.up.proj", self.options["dec_channels"][level]
            x = self.activate(f"{key}.1", self.linear(f"{key}.0", x, width))
            skip = self.activate(f"{key}_skip.1", self.linear(f"{key}_skip.0", skip, width))
            x = self.blocks("dec", level, skip + x[parents], skip, coords, depth)
        return self.linear("seg_head", x, self.classes)
