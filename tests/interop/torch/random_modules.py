"""Small modules that mix writes in place, views, grad modes, buffers and custom functions.

`python -m tests.interop.torch.random_modules --modules 2000` holds many against eager PyTorch.
"""

import argparse
import collections
import copy
import random
import re

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F  # noqa: F401 (the drawn code uses it)

import lamina as lm

WIDTH = 4


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -ctx.factor * g, None


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x > 0.123).float()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0].clone())

    @staticmethod
    def backward(ctx, g):
        g = g.clone()
        g[ctx.saved_tensors[0].abs() > 1.1] = 0
        return g


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a + 1, b.sin())
        return a * b, a - b

    @staticmethod
    def backward(ctx, g, h):
        a, b = ctx.saved_tensors
        return g * b + 2 * h, (g * a if ctx.needs_input_grad[1] else None)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(0.5))
        return x

    @staticmethod
    def backward(ctx, g):
        return 3 * g


# In these lines `new` is a fresh variable, `a` and `b` are earlier ones, and `k` is a column.
# Every variable has the shape [batch, WIDTH].
FUNCTIONS = [
    "new = self.linear(a * 1)",
    "new = self.norm(a + x)",
    "new = a + b",
    "new = (a + 0.5) * self.scale",
    "new = F.selu(a + 0.01)",
    "new = (a - b).sin()",
    "new = a.clone()",
    "new = a - self.mean",
    "new = a * (self.inner.scratch + 1) + self.count",
    "new = a + self.norm.running_mean",
]
ALIASES = [
    "new = a.detach()",
    "new = a.data",
    "new = a[:]",
    "new = a.view(-1, 2, 2).flatten(1)",
    "new = a.t().contiguous().t()",
    "new = a.unsqueeze(1).squeeze(1)",
    "new = a.contiguous().float()",
]
PARTS = [
    "a",
    "a[:, k]",
    "a[:, 1:3]",
    "a[0]",
    "a[-1:, ::2]",
    "a.t()[k]",
    "a.unflatten(1, (2, 2)).transpose(1, 2)[:, 1]",
    "a.unflatten(1, (2, 2)).diagonal(0, 1, 2)",
    "a.narrow(1, 1, 2)",
    "a.detach()[:, k]",
]
WRITES = [
    "{part}.mul_(0.7)",
    "{part}.add_({other} * 0.5)",
    "{part}.copy_({other} + 1)",
    "{part}.zero_()",
    "{part}[...] = 0.25",
    "{part}.clamp_(-0.31, 0.43)",
    "{part}.sub_(self.scale[k])",
    "a[:, self.columns] = b[:, :2] * 2",
    "a[b > 0.37] = -1.5",
    "a[:, [k, 0]] += 1",
    "a[:, self.columns[0]] = b[:, k] * 3",
    "a[torch.arange(len(a)), (x * 1).argmax(1)] = 2.0",
    "a.index_add_(1, self.columns, b[:, 2:] * 1)",
    "a.scatter_(1, x.argmin(1, keepdim=True), b[:, :1] * 2)",
    "torch.add(b.detach(), 1, out=a.detach())",
]
UPDATES = [
    "self.mean.mul_(0.5).add_(0.5 * a.detach().mean(0))",
    "self.mean = 0.9 * self.mean + 0.1 * a.detach()[0]",
    "self.mean[k] = a.detach().sum()",
    "self.mean.data = a.detach().amax(0)",
    "self.count += 1",
    "self.inner.scratch = self.inner.scratch.lerp(a.detach()[-1], 0.25)",
    "self.inner.scratch[:2].add_(len(a))",
    "self.norm.running_var.mul_(1.1)",
]
CUSTOM = [
    "new = Reverse.apply(a, 0.5) * 1",
    "new = Sign.apply(a)",
    "new = Pair.apply(a, b)[k % 2]",
    "new = sum(Pair.apply(a, self.scale.expand_as(a)))",
    "new = Halve.apply(a.clone())",
    "Halve.apply(a)",
]
BLOCKS = [
    "torch.no_grad()",
    "torch.no_grad()",
    "torch.enable_grad()",
    "torch.set_grad_enabled(self.training)",
    "torch.autocast('cpu', enabled=False)",
    "torch.inference_mode()",
]


class Drawn(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, eps=0.1)
        self.scale, self.inner = nn.Parameter(torch.randn(WIDTH)), nn.Module()
        self.register_buffer("mean", torch.randn(WIDTH))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("columns", torch.tensor([3, 1]))
        self.inner.register_buffer("scratch", torch.randn(WIDTH), persistent=False)


def source(draw):
    """The text of a `forward`."""
    names = ["v0", "v1"]
    lines = ["def forward(self, x):", " v0 = x * 1", " v1 = self.linear(x)"]

    def statements(count, depth):
        for _ in range(count):
            indent = " " * depth
            if depth < 3 and draw.random() < 0.25:
                lines.append(f"{indent}with {draw.choice(BLOCKS)}:")
                statements(draw.randint(1, 3), depth + 1)
                continue
            kind = draw.choice([FUNCTIONS, ALIASES, WRITES, WRITES, UPDATES, CUSTOM])
            part = draw.choice(PARTS)
            line = draw.choice(kind).format(part=part, other="b" + part[1:])
            words = {"a": draw.choice(names), "b": draw.choice(names), "k": draw.randrange(WIDTH)}
            if line.startswith("new"):
                names.append(words.setdefault("new", f"v{len(names)}"))
            line = re.sub(r"\b(a|b|k|new)\b", lambda word, words=words: str(words[word[0]]), line)
            lines.append(indent + "if self.training: " * (kind is UPDATES) + line)

    statements(draw.randint(3, 8), 1)
    lines.append(f" return {' + '.join(names)}, {draw.choice(names)} * 2")
    return "\n".join(lines)


def eager_steps(module, batches):
    """For two training steps and a prediction: the inputs, and all that comes of them."""
    steps = []
    for x, training in zip(batches, [True, True, False], strict=True):
        x = x.clone().requires_grad_()
        outputs = module.train(training)(x)
        cotangents = [torch.randn_like(y) for y in outputs]
        sources = {"x": x, **dict(module.named_parameters())}
        total = sum((y * g).sum() for y, g in zip(outputs, cotangents, strict=True))
        found = torch.autograd.grad(total, [*sources.values()], materialize_grads=True)
        state = {key: value.clone() for key, value in module.state_dict().items()}
        gradients = dict(zip(sources, found, strict=True))
        steps.append((x.detach(), training, cotangents, outputs, gradients, state))
    return steps


def drawn(seed):
    """A module that PyTorch can run and differentiate, its source, and PyTorch's answers."""
    draw = random.Random(seed)
    while True:
        torch.manual_seed(draw.getrandbits(32))
        text, namespace = source(draw), dict(globals())
        exec(compile(text, f"<module {seed}>", "exec"), namespace)
        module = type("Drawn", (Drawn,), {"forward": namespace["forward"]})()
        example = draw.choice([torch.randn, torch.randn, torch.zeros])(
            draw.choice([1, 2, 6]), WIDTH
        )
        batches = [torch.randn(size, WIDTH) for size in (5, 3, draw.choice([1, 7]))]
        try:
            copy.deepcopy(module).eval()(example.clone().requires_grad_() * 1)
            return module, text, example, eager_steps(copy.deepcopy(module), batches)
        except RuntimeError:  # autograd forbids many such writes
            continue


def assert_equal(ours, theirs, name):
    theirs = theirs.detach().numpy()
    scale = max(1, np.abs(theirs).max())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * scale, err_msg=name)


def verdict(seed, backend="numpy"):
    """ "equal", "refused" or "wrong", and the details."""
    module, text, example, steps = drawn(seed)
    before = copy.deepcopy(module.state_dict())
    try:
        model = lm.from_torch(module, example)
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
        for x, training, cotangents, outputs, gradients, state in steps:
            mode = lm.Mode.TRAINING if training else lm.Mode.INFERENCE
            found, to_x, ours = lm.forward_backward(model, x, cotangents, mode, backend)
            for index, y in enumerate(outputs):
                assert_equal(found[index], y, f"output {index}")
            for key, gradient in gradients.items():
                assert_equal({"x": to_x, **ours}.get(key, 0), gradient, f"the gradient of {key}")
            held = model.state_dict()
            for key in state.keys() - {"norm.num_batches_tracked"}:
                assert_equal(held[key], state[key], key)
    except lm.LaminaError as error:
        return "refused", f"{text}\n{error}"
    except AssertionError as error:
        return "wrong", f"{text}\n{error}"
    return "equal", text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modules", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--backend", default="numpy")
    options, counts = parser.parse_args(), collections.Counter()
    torch.set_num_threads(1)
    for seed in range(options.first, options.first + options.modules):
        kind, details = verdict(seed, options.backend)
        counts[kind] += 1
        if kind != "equal":
            print(f"seed {seed} is {kind}:\n{details}\n", flush=True)
    print(dict(counts))
    raise SystemExit(bool(counts["wrong"]))
