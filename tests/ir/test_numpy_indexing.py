import numpy as np
import pytest

from lamina import nn
from lamina.errors import RangeError

CASES = [
    "x[0], x[-1, 1], x[1, 2, 3], x[np.int64(1)], x[()], s[...], s[None], *y",
    "x[:, 1:], x[..., ::2], x[::-1, :, 3:0:-2], x[:, 5:], x[:, -9:9], v[-9::-1]",
    "x[None, ..., None], x[:, None, 1], x[0, ..., None, -1]",
    "x[[1, 1, -2]], x[:, [2, 0]], x[..., np.array([[0], [-1]])], y[[]], y[range(2)]",
    "x[[0, 1], :, [3, 0]], x[:, [[0], [2]], [1, 3]], x[0, :, [1, 2]], x[:, 0, [1, 2]]",
    "x[:, [0, 1], ..., [1, 2]], x[:, [0, 1], None, [1, 2]], x[None, [0, 1], 1:]",
    "x[i], x[:, j], y[small], x[k], x[:, k]",
    "x[i, j], x[i, :, j], x[np.arange(2), j, 1], v[k + np.arange(2)], y[np.arange(3), y.argmax(1)]",
    "n[j], flags[:, i], small[j]",
    "y[[True, False, True]], x[:, np.eye(3, 4, dtype=bool)], x[[True, True], :, [0, 3]]",
    "x.take(i), np.take(x, j, 1), np.take(y, 1, axis=-1), np.take(v, [[0, -1]])",
    "np.take(v, n, mode='wrap'), np.take(v, n, mode='clip'), np.take(v, [9], mode='wrap')",
    "np.take_along_axis(y, n % 4 - 2, 1), np.take_along_axis(x, x.argmax(1, keepdims=True), 1)",
    "np.take_along_axis(y, j, None), np.take_along_axis(y, j[None], 1)",
    "np.take_along_axis(np.arange(5.0), j, 0)",
]


@pytest.mark.parametrize("expression", CASES)
def test_matches_numpy(expression, matches_numpy):
    matches_numpy(expression)


def test_random_subscripts_match_numpy():
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 3, 3, 3))
    parts = [0, -1, None, slice(None), slice(None, 0, -2), [2, -3], [[0], [1]], [True, False, True]]
    keys = []
    for _ in range(300):
        key = [parts[choice] for choice in random.integers(len(parts), size=random.integers(5))]
        if random.random() < 0.5:
            key.insert(random.integers(len(key) + 1), ...)
        keys.append(tuple(key))
    results = nn.Identity().map(lambda x: [x[key] for key in keys])(x, backend="numpy")
    for key, result in zip(keys, results, strict=True):
        np.testing.assert_array_equal(result, x[key], err_msg=str(key), strict=True)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize("index", [np.int64(3), np.int64(-4), np.uint64(2**64 - 1)])
def test_a_traced_index_is_checked_in_every_call(index, backend):
    layer = nn.Identity().map(lambda inputs: inputs[0][:, inputs[1]])
    x, good = np.float32([[1, 2, 3]]), np.array([0, 2], index.dtype)
    np.testing.assert_array_equal(layer(x, good, backend=backend), [[1, 3]])
    with pytest.raises(RangeError, match=rf"index {index} at \[1\] .* axis 1 of shape \(1, 3\)"):
        layer(x, np.array([0, index], index.dtype), backend=backend)
