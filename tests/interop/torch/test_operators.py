"""Each family of operators, imported at one size and interpreted at another."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lamina as lm

from .comparison import Function, assert_close, assert_predicts, assert_trains


def arithmetic(x):
    whole = (x * 10).long()
    return [
        torch.add(x, x, alpha=2) - 1 / (2 - x.sigmoid()) * x.abs().sqrt() ** 3,
        x.exp().log1p().rsqrt().atan() + x.erf().floor() + x.clamp(-0.5, 0.5) + x.clamp_min(0),
        torch.div(whole, 3, rounding_mode="trunc") + whole // 4 + whole % 5 + whole.int(),
        whole / 2 + 2**x + torch.max(x, -x) + x / x.shape[0] ** 0.5,
        torch.where((x > 0) & ~(x > 1) | (whole == -3), x, 2.0).masked_fill(x < -1, 7),
        (x > 0) + (x > 1),
        torch.einsum("bct,bdt->bcd", x, x) + torch.baddbmm(x @ x.mT, x, x.mT, beta=2, alpha=3),
    ]


def activations(x):
    plain = [F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.leaky_relu, F.tanh]
    plain += [F.hardtanh, F.hardswish, F.hardsigmoid, F.softplus, F.softsign, F.logsigmoid]
    return [
        *(function(3 * x) for function in plain),
        F.gelu(x, approximate="tanh") + F.softplus(x, 2, 1) + x.softmax(1) + x.log_softmax(-1),
        F.glu(x, 1),
    ]


def reductions(x):
    return [
        x.sum() + x.mean((0, 2), keepdim=True) + x.amax(0) + x.min() + x.prod(1, keepdim=True),
        *x.max(1),
        *x.min(2, keepdim=True),
        x.argmax(-1) + (x > 0).sum(2) + (x > 0).any(2) + (x * 3).sum(2, dtype=torch.long),
        x.var(1) + x.std(1, unbiased=False) + x.var() + x.logsumexp(1) + x.norm(dim=1) + x.norm(),
        F.normalize(x, p=1) + x.cumsum(2),
    ]


def movement(x):
    batch, _, length = x.shape
    order = torch.arange(length).flip(0)
    return [
        x.view(batch, 2, 2, -1).permute(0, 3, 1, 2).flatten(1),
        x.transpose(1, 2).unflatten(2, (2, 2)).unsqueeze(1).expand(-1, 3, -1, -1, -1).squeeze(2),
        torch.cat([x[:, 1:, ::2], x[:, -1:, ::2]], 1).roll(1, 2).repeat(2, 1, 1).tril(),
        torch.stack(x.unbind(1), -1) + x[:, 0, :, None] + x.new_ones(length, 4) + x[0].t(),
        *x.chunk(3, 1),
        *x.split([1, 3], 1),
        x[..., order] + x.index_select(2, order) + x.repeat_interleave(2, 0)[:batch],
        x.gather(1, x.argmax(1, keepdim=True)[:, :, :2]),
        x.unfold(1, 3, 1),
        F.one_hot(x.argmax(1), 4),
        *(F.pad(x, (1, 2), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (-1, 2, 1, 0), value=3),
    ]


def assignments(x):
    y = x * 2
    view = y[:, 1]
    y += 1
    y[:, 0] = x[:, 3]
    y[:, 2:, 1:].mul_(3)
    y[y < 0] = 5
    return y, view


def attention(x):
    heads = x.transpose(1, 2)[:, None].expand(-1, 2, -1, -1)
    seen = (x[:, 0] > 0)[:, None, None]
    attend = F.scaled_dot_product_attention
    return [
        attend(heads, heads, heads, seen),
        attend(heads, heads, heads, is_causal=True, scale=0.3),
        attend(heads, heads[:, :1], heads[:, :1], enable_gqa=True),
    ]


def pooling(x):
    image = x[:, :, None] * x[..., None]
    return [
        F.max_pool1d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool1d(x, 2, padding=1, count_include_pad=False),
        F.max_pool2d(image, (2, 3), padding=1),
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(image, 3, 2, 1, True, True, 5),
        *(F.adaptive_avg_pool2d(image, size) for size in (1, 3, (2, None))),
        F.adaptive_avg_pool1d(x, 1) + F.adaptive_max_pool1d(x, 4),
        F.adaptive_max_pool2d(image, 1),
    ]


def resampling(x):
    image = x[:, :, None] * x[..., None]
    return [
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, size=(4, 11), mode="bilinear"),
        F.interpolate(image, scale_factor=1.5, mode="bilinear", align_corners=True),
        F.interpolate(image, scale_factor=(0.7, 1.3), mode="bicubic"),
        F.interpolate(image, size=(5, 1), mode="bicubic", align_corners=True),
        *(F.interpolate(x, size=13, mode=mode) for mode in ("nearest", "nearest-exact", "linear")),
        F.pixel_shuffle(image, 2),
    ]


@pytest.mark.parametrize(
    "function",
    [arithmetic, activations, reductions, movement, assignments, attention, pooling, resampling],
)
def test_functions(function):
    module = Function(function)
    model = lm.from_torch(module, torch.randn(2, 4, 6))
    for shape in [(3, 4, 9), (1, 4, 7)]:
        assert_predicts(model, module, torch.randn(shape), backend="numpy")


SEQUENCES, IMAGES = (4, 9), (4, 9, 8)
LAYERS = {
    "convolution 1d": (SEQUENCES, lambda: nn.Conv1d(4, 6, 3, 2, 1, 2, groups=2)),
    "same 1d": (SEQUENCES, lambda: nn.Conv1d(4, 2, 4, padding="same", bias=False)),
    "convolution 2d": (IMAGES, lambda: nn.Conv2d(4, 4, (3, 2), (2, 1), (1, 0), groups=4)),
    "reflected": (IMAGES, lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")),
    "transposed 1d": (SEQUENCES, lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1)),
    "transposed 2d": (IMAGES, lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)),
    "batch norm": (SEQUENCES, lambda: nn.BatchNorm1d(4, momentum=0.3)),
    "untracked": (IMAGES, lambda: nn.BatchNorm2d(4, track_running_stats=False)),
    "norms": (
        IMAGES,
        lambda: nn.Sequential(
            nn.GroupNorm(2, 4),
            nn.PReLU(4),
            nn.InstanceNorm2d(4, affine=True),
            nn.LayerNorm((9, 8)),
            nn.RMSNorm(8),
        ),
    ),
    "local response": (IMAGES, lambda: nn.Sequential(nn.Linear(8, 3), nn.LocalResponseNorm(2, 1))),
    "decomposed": (IMAGES, lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Upsample(scale_factor=2))),
    "encoder": ((5, 8), lambda: nn.TransformerEncoderLayer(8, 2, 6, 0.0, batch_first=True)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    shape, make = LAYERS[name]
    module = make()
    model = lm.from_torch(module, torch.randn(1, *shape))
    assert_trains(model, module, torch.randn(3, *shape), backend="numpy")
    assert_predicts(model, module, torch.randn(1, *shape), backend="numpy")


VOLUMES = (4, 7, 6, 8)
WINDOWED = [
    (VOLUMES, nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 2), (1, 0, 2), (1, 2, 1), groups=2)),
    (VOLUMES, nn.Conv3d(4, 4, 2, padding="same", groups=4, bias=False)),
    (VOLUMES, nn.Sequential(nn.Conv3d(4, 3, 3, padding=1), nn.BatchNorm3d(3), nn.MaxPool3d(2))),
    (VOLUMES, nn.ConvTranspose3d(4, 6, 3, (2, 1, 2), 1, (1, 0, 0), groups=2)),
    (VOLUMES, nn.ConvTranspose3d(4, 2, 2, dilation=3, output_padding=2)),
    (SEQUENCES, nn.MaxPool1d(3, 2, 1, dilation=2)),
    (IMAGES, nn.MaxPool2d((2, 3), (3, 2), 1, dilation=(3, 2), ceil_mode=True)),
    (VOLUMES, nn.MaxPool3d(3, 2, 1, dilation=(2, 1, 2), ceil_mode=True)),
    (VOLUMES, nn.AvgPool3d(3, 2, 1, ceil_mode=True)),
    (VOLUMES, nn.AvgPool3d((2, 3, 2), padding=1, count_include_pad=False)),
    (VOLUMES, nn.AvgPool3d(2, divisor_override=3)),
    (VOLUMES, nn.Sequential(nn.AdaptiveMaxPool3d((3, 3, 4)), nn.AdaptiveAvgPool3d(1))),
    (VOLUMES, nn.Sequential(nn.AdaptiveAvgPool3d((7, 3, 2)), nn.AdaptiveMaxPool3d(1))),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("shape", "module"), WINDOWED, ids=lambda each: type(each).__name__)
def test_volumes_and_dilated_pooling(shape, module):
    torch.manual_seed(0)
    module = nn.Sequential(nn.PReLU(4), module)  # its gradient follows from that of the input
    model = lm.from_torch(module, torch.randn(1, *shape))
    assert_trains(model, module, torch.randn(2, *shape))
    assert_predicts(model, module, torch.randn(3, *shape), backend="numpy")


def test_the_first_maximum_of_a_volume_takes_the_gradient():
    module = nn.MaxPool3d(3, 2, 1)
    x = torch.randint(3, (2, *VOLUMES), generator=torch.Generator().manual_seed(0)).float()
    y = module(x.requires_grad_())
    y.sum().backward()
    model = lm.from_torch(module, x.detach())
    assert_close(lm.forward_backward(model, x.detach(), torch.ones_like(y))[:2], (y, x.grad))


def test_the_padding_row_of_an_embedding_does_not_learn():
    module, indices = nn.Embedding(5, 3, padding_idx=2), torch.tensor([[2, 1], [4, 2]])
    assert_trains(lm.from_torch(module, indices), module, indices, backend="numpy")


def test_gradients_stop_where_they_do_in_pytorch():
    class Stopping(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            with torch.no_grad():
                scale = y.sin()
            return y * scale + y.detach() ** 2

    module, x = Stopping(3, 2), torch.randn(4, 3)
    assert_trains(lm.from_torch(module, x), module, x, backend="numpy")
