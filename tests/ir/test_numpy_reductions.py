import pytest

CASES = [
    "x.sum(), x.sum(1), np.sum(x, (0, -1), keepdims=True), x.sum(()), s.sum(), x.sum(out=None)",
    "x.prod(1), np.prod(v), x.mean(), np.mean(x, (0, 2), float)",
    "x.max(), x.min(-1, keepdims=True), np.ptp(x, 1)",
    "x.var(), np.var(x, 1, ddof=1), x.std(-1, keepdims=True), np.std(x, (0, 1), ddof=1)",
    "x.argmax(), x.argmin(1), np.argmin(n, 0, keepdims=True), flags.argmax(1), flags.argmin(1)",
    "special.argmin(), special.argmax(), special.max(), special.cumsum()",
    "np.nansum(special[:6] * special[3:].clip(-9, 9)), np.nanmean(special.clip(-2, 9))",
    "flags.any(), flags.all(0), np.any(n, 1, keepdims=True), y.all(), np.count_nonzero(n, 1)",
    "n.sum(), n.prod(1), flags.sum(0), n.sum(dtype='int32'), n.sum(0, float), n.mean(), n.var()",
    "empty.sum(0), empty.prod(0), empty.cumsum(0)",
    "empty.any(0), empty.all(0)",
    "x.cumsum(1), np.cumprod(y, -1)",
    "long.cumsum()",
    "n.cumsum(), flags.cumsum(0), np.cumsum(flags, 1, float)",
    "np.average(x), np.average(x, 1, positive[:, 0]), np.average(y, weights=positive)",
    "np.average(x, (2, 1), positive.T, returned=True, keepdims=True)",
    "np.linalg.norm(x), np.linalg.norm(x, axis=-1, keepdims=True), np.linalg.norm(y, 'fro')",
    "list(map(np.linalg.norm, [v] * 6, (0, 1, 3, -1, np.inf, -np.inf)))",
    "np.linalg.norm(y, 1), np.linalg.norm(y, -1), np.linalg.norm(x, np.inf, (2, 0))",
]


@pytest.mark.parametrize("expression", CASES)
def test_matches_numpy(expression, matches_numpy):
    matches_numpy(expression)
