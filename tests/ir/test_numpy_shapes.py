import pytest

CASES = [
    "x.reshape(4, -1), np.reshape(x, (-1,), order='C'), x.ravel(), x.flatten(), s.ravel()",
    "x.T, x.mT, x.transpose(1, 0, 2), x.swapaxes(0, -1), np.moveaxis(x, (0, 1), (-1, 0))",
    "np.expand_dims(y, (0, -1)), x[:1, :, :1].squeeze(), np.squeeze(x[:1, :, :1], -1)",
    "np.atleast_1d(s), *np.atleast_2d(v, x), *np.atleast_3d(s, v, y)",
    "np.broadcast_to(v, (2, 4)), *np.broadcast_arrays(v, y[:, :1])",
    "v * np.shape(x)[1], v * np.ndim(x), v * np.size(x), v * np.size(x, -1), v * len(x)",
    "np.concatenate([y, n, np.ones((1, 4))]), np.concatenate([y, v], None), np.append(v, 1)",
    "np.stack([y, unit], -1), np.stack([s, 2]), np.stack(x, 1)",
    "np.hstack([v, s]), np.hstack([y, unit]), np.vstack([y, v])",
    "np.dstack([y, unit]), np.column_stack([v, w])",
    "*np.split(x, 2, -1), *np.split(v, [1, -1, 9]), *np.array_split(y, 3, axis=1)",
    "np.tile(y, 2), np.tile(v, (2, 1, 3)), np.tile(y, (0, 1))",
    "y.repeat(2), np.repeat(x, 3, 1), np.repeat(y, [2, 0, 1], axis=0)",
    "np.flip(x), np.flip(x, 1), np.fliplr(y), np.flipud(y)",
    "np.roll(y, 5), np.roll(x, (1, -1), (1, 2)), np.roll(y, 4, -1), np.roll(empty, 1, 0)",
    "np.pad(y, 1), np.pad(y, ((0, 2), (1, 0)), constant_values=((1, 2), (3, 4)))",
    "np.pad(y, (1, 2), 'edge'), np.pad(v, (7, 0), 'reflect')",
    "np.pad(x, ((0, 0), (1, 1), (2, 2)), 'reflect')",
    "np.pad(v, (2, 9), 'symmetric'), np.pad(v, 5, mode='wrap')",
    "np.pad(n, 1, constant_values=-1), np.pad(flags, 1, 'edge'), np.pad(small, (0, 2))",
    "np.tril(x), np.triu(y, 1), np.tril(v, -1), np.triu(flags)",
    "np.diagonal(y), np.diagonal(y, -1), np.diagonal(x, 2, 1, 2), np.diagonal(x, 0, 2, 0)",
    "np.diagonal(y, 9), np.diagonal(y, -9), np.diag(y, 1), np.diag(v), np.diag(v, -2), np.trace(x)",
    "np.diff(x), np.diff(y, 2, 0), np.diff(y, prepend=0, append=unit), np.diff(flags)",
    "np.zeros_like(y), np.ones_like(n), np.full_like(n, 2.5), np.full_like(y, s)",
    "np.ones_like(y, bool), np.zeros_like(flags, float, shape=(2, 1))",
]


@pytest.mark.parametrize("expression", CASES)
def test_matches_numpy(expression, matches_numpy):
    matches_numpy(expression)
