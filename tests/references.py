"""The papers' equations, written plainly. They share no code with the package."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional


def conv(x, weight, bias=None, stride=1, groups=1, dilation=1):
    padding = [size // 2 * dilation for size in weight.shape[2:]]
    return getattr(functional, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def subset(weights, prefix):
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def instance_norm(x, weight, bias):
    axes = tuple(range(2, x.ndim))
    normal = (x - x.mean(axes, keepdim=True)) / (x.var(axes, correction=0, keepdim=True) + 1e-5).sqrt()
    return (normal.movedim(1, -1) * weight + bias).movedim(-1, 1)


# The CMR paper


def attention(x, weights, axes):
    strips = []
    for k, axis in enumerate(axes):
        # Eq. 3, one channel at a time: the sum of five shifted copies.
        taps = weights[f"strips.{k}.depthwise.weight"].reshape(x.shape[1], 5)
        padded = functional.pad(x.movedim(2 + axis, -1), (2, 2))
        shifted = [padded[..., i : i + x.shape[2 + axis]].movedim(-1, 2 + axis) for i in range(5)]
        depthwise = torch.einsum("ibc...,ci->bc...", torch.stack(shifted), taps)
        pointwise = subset(weights, f"strips.{k}.pointwise.")
        strips.append(conv(depthwise, pointwise["weight"], pointwise["bias"]))
    # Eq. 4.
    logits = conv(torch.cat(strips, 1), weights["map_attention.weight"], weights["map_attention.bias"])
    return sum(logits.softmax(1)[:, [k]] * strip for k, strip in enumerate(strips))


def block(x, weights, kernel, stride):
    common = conv(x, weights["conv.weight"], weights["conv.bias"], stride)
    pooled = getattr(functional, f"max_pool{x.ndim - 2}d")(x, stride, ceil_mode=True)
    axes = [axis for axis, size in enumerate(kernel) if size > 1]
    directional = attention(pooled, subset(weights, "attention."), axes)
    same_shape = max(stride) == 1 and x.shape[1] == common.shape[1]
    return functional.leaky_relu(
        instance_norm(common, **subset(weights, "conv_norm."))
        + instance_norm(directional, **subset(weights, "attention_norm."))
        + (x if same_shape else conv(x, weights["residual.weight"], stride=stride))
    )


def gated_skip(encoder, decoder, weights):
    return decoder + encoder * conv(torch.cat((encoder, decoder), 1), **subset(weights, "conv.")).sigmoid()


def axial_block(x, weights):
    for axis in range(x.ndim - 2):
        own = subset(weights, f"axes.{axis}.")
        line = [None if a == axis else 1 for a in range(x.ndim - 2)]
        attended = self_attention(instance_norm(x, **subset(own, "0.")), subset(own, "1."), line)
        x = x + conv(attended, **subset(own, "2."))
    return x


def unet(x, weights, kernels, strides, bottleneck="cmr", gated=True):
    """Fig. 4 with two blocks a stage. Returns the logits of every decoder stage, largest first."""
    unstrided = [1] * (x.ndim - 2)
    deepest = len(kernels) - 1
    skips = []
    for s, (kernel, stride) in enumerate(zip(kernels, strides, strict=True)):
        x = block(x, subset(weights, f"encoder.stages.{s}.0."), kernel, stride)
        if s < deepest:
            x = block(x, subset(weights, f"encoder.stages.{s}.1."), kernel, unstrided)
            skips.append(x)
    if bottleneck == "cmr":
        x = block(x, subset(weights, "encoder.bottleneck.0."), kernels[-1], unstrided)
    elif bottleneck == "axial":
        x = axial_block(x, subset(weights, "encoder.bottleneck.0."))
    logits = []
    for i, s in enumerate(reversed(range(deepest))):
        stage = subset(weights, f"decoder.stages.{i}.")
        upsample = getattr(functional, f"conv_transpose{x.ndim - 2}d")
        x = upsample(x, **subset(stage, "upsample."), stride=strides[s + 1])
        x = gated_skip(skips[s], x, subset(stage, "gate.")) if gated else x + skips[s]
        for b in range(2):
            x = block(x, subset(stage, f"blocks.{b}."), kernels[s], unstrided)
        logits.insert(0, conv(x, **subset(weights, f"decoder.seg_layers.{i}.")))
    return logits


def contour(image, valid):
    """The largest minus the smallest valid value around each valid voxel."""
    result = np.zeros(image.shape)
    for index in itertools.product(*map(range, image.shape)):
        if valid[index]:
            window = tuple(slice(max(i - 1, 0), i + 2) for i in index)
            result[index] = np.ptp(image[window][valid[window]])
    return result


def contour_loss(probabilities, target, weights=None, mask=None):
    """Eq. 5 in NumPy, one class at a time."""
    probabilities, target = np.asarray(probabilities, float), np.asarray(target, float)
    valid = np.ones(target[:, 0].shape, bool) if mask is None else np.asarray(mask)[:, 0]
    total = weight_sum = 0
    for c in range(target.shape[1]):
        true = np.array([contour(*pair) for pair in zip(target[:, c], valid, strict=True)])
        predicted = np.array([contour(*pair) for pair in zip(probabilities[:, c], valid, strict=True)])
        if true.any():
            weight = 1 if weights is None else weights[c]
            total += weight * np.sqrt(((true - predicted) ** 2).sum() / (true**2).sum())
            weight_sum += weight
    return total / weight_sum if weight_sum else 0.0


# The BoT-UNet paper


def self_attention(x, weights, window, heads=4):
    """Eqs. 2 to 6, one voxel at a time, with nothing padded."""
    q, k, v = conv(x, weights["qkv.weight"]).unflatten(1, (3, heads, -1)).unbind(1)
    size, axes = x.shape[2:], [axis for axis, edge in enumerate(window) if edge != 1]
    edges = [edge or n for edge, n in zip(window, size, strict=True)]
    results = []
    for i in itertools.product(*map(range, size)):
        starts = [index - index % edge for index, edge in zip(i, edges, strict=True)]
        box = [slice(a, min(a + edge, n)) for a, edge, n in zip(starts, edges, size, strict=True)]
        others = np.mgrid[box].reshape(len(size), -1)
        r = 0
        for number, axis in enumerate(axes):
            table = weights[f"positions.{number}"]
            reach = window[axis] - 1 if window[axis] else 7
            r = r + table[np.clip(others[axis] - i[axis], -reach, reach) + reach].T
        keys, values = k[(..., *box)].flatten(3), v[(..., *box)].flatten(3)
        logits = (q[(..., *i, None)] * (keys + r)).sum(2, keepdim=True) / math.sqrt(q.shape[2])
        results.append((logits.softmax(3) * values).sum(3).flatten(1))
    return torch.stack(results, 2).unflatten(2, size)


def conv_norm(x, weights, turn):
    return instance_norm(conv(x, **subset(weights, "conv.")), **subset(weights, f"norms.{turn}."))


def bot_block(x, weights, kernel, turn):
    """Eq. 1."""
    window = (4, 4, 4) if kernel == (3, 3, 3) else [8 if size == 3 else 1 for size in kernel]
    y = functional.leaky_relu(conv_norm(x, subset(weights, "conv1."), turn))
    y = self_attention(y, subset(weights, "mhsa."), window)
    y = functional.leaky_relu(conv_norm(y, subset(weights, "conv2."), turn))
    y = conv_norm(y, subset(weights, "conv3."), turn)
    residual = x if x.shape == y.shape else conv_norm(x, subset(weights, "residual."), turn)
    return functional.leaky_relu(y + residual)


def hfib(x, weights, turn):
    """Eqs. 7 and 8, and the bottleneck."""
    for stage in range(2):
        own = subset(weights, f"integrations.{stage}.")
        branches = [conv(x, **subset(own, f"convs.{b}."), dilation=d) for b, d in enumerate((1, 1, 2))]
        x = x + sum(
            instance_norm(functional.leaky_relu(branch), **subset(own, f"norms.{b}.{turn}."))
            for b, branch in enumerate(branches)
        )
    return functional.leaky_relu(conv_norm(x, subset(weights, "bottleneck."), turn))


def cfeb(x, weights, turn):
    """Eq. 9."""
    contexts = [x]
    for i, size in enumerate((3, 5, 7)):
        assert weights[f"levels.{i}.weight"].shape[-1] == size
        contexts.append(conv(contexts[-1], weights[f"levels.{i}.weight"], groups=x.shape[1]))
    total = sum(c * conv(c, **subset(weights, f"gates.{i}.")).sigmoid() for i, c in enumerate(contexts[1:]))
    fused = conv(conv(total, **subset(weights, "modulator.")), **subset(weights, "fusion."))
    return instance_norm(conv(x, **subset(weights, "query.")) + fused, **subset(weights, f"norms.{turn}."))


def bot_unet(image, weights, kernels, strides, with_cfeb, with_hfib, passes):
    """Fig. 1 with one block a level. Returns the logits of every decoder level, largest first."""
    dims, deepest = image.ndim - 2, len(kernels) - 1
    decoded = {}
    for turn in range(passes):
        x, skips = image, []
        for s, (kernel, stride) in enumerate(zip(kernels, strides, strict=True)):
            level = subset(weights, f"encoder.stages.{s}.")
            x = getattr(functional, f"max_pool{dims}d")(x, stride)
            if passes == 2 and s < deepest:
                nothing = x.new_zeros(len(x), len(level["first.conv3.conv.bias"]), *x.shape[2:])
                x = torch.cat((x, decoded.get(s, nothing)), 1)
            x = bot_block(x, subset(level, "first."), kernel, turn)
            x = hfib(x, subset(level, "others.0."), turn) if with_hfib else x
            skips.append(x)
        x = cfeb(x, subset(weights, "encoder.cfeb."), turn) if with_cfeb else x
        for i, s in enumerate(reversed(range(deepest))):
            level = subset(weights, f"decoder.stages.{i}.")
            upsample = getattr(functional, f"conv_transpose{dims}d")
            x = upsample(x, **subset(level, "resample."), stride=strides[s + 1])
            x = decoded[s] = bot_block(torch.cat((x, skips[s]), 1), subset(level, "first."), kernels[s], turn)
    return [
        conv(decoded[s], **subset(weights, f"decoder.seg_layers.{deepest - 1 - s}.")) for s in range(deepest)
    ]
