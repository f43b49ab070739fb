import pytest

CASES = [
    "x @ w, y @ v, v @ w, v @ v",
    "x @ v, v @ x.mT, np.ones((2, 3)) @ y, n @ w",
    "(n + 10**8) @ n.T, n[0] @ n[1], flags @ flags.T, np.dot(n, 2), np.outer(flags, flags)",
    "x.dot(w), np.dot(y, x.mT), np.dot(v, v), np.dot(s, y)",
    "np.inner(x, y), np.outer(y, v), np.vdot(y, unit)",
    "np.tensordot(x, y), np.tensordot(x, y, ([2, 1], [1, 0])), np.tensordot(v, v, 0)",
    "np.einsum('ij,jk->ki', y, w), np.einsum('ij,jk', y, w), np.einsum('ba', y)",
    "np.einsum('bqd,bkd->bqk', x, x, optimize=True), np.einsum('bij,ij->i', x, y)",
    "np.einsum('...d, de -> ...e', x, w), np.einsum('...j,...j', x, y), np.einsum('i...->...', x)",
    "np.einsum('ii', square), np.einsum('ii->i', square), np.einsum('ii,ij->j', square, w)",
    "np.einsum('i,j->ji', v, v), np.einsum('ij,ij->ij', y, unit), np.einsum(',i', s, v)",
    "np.einsum('ij,kl,jk->il', y, w, square), np.einsum('ij,ij->i', y[:, :1], unit[:1])",
    "np.einsum('ij,kj', n, n), np.einsum('ij->', n)",
]


@pytest.mark.parametrize("expression", CASES)
def test_matches_numpy(expression, matches_numpy):
    matches_numpy(expression, atol=1e-5)
