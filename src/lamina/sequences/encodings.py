"""A tokenizer's dict, as rows without their padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lamina.errors import ArgumentError, ShapeError, located
from lamina.ir import dtypes
from lamina.nn.batches import Samples
from lamina.sequences.ragged import Ragged

IDS, MASK = "input_ids", "attention_mask"
PER_TOKEN = {
    IDS: None,
    MASK: 0,
    "token_type_ids": 0,
    "position_ids": 0,
    "special_tokens_mask": 1,
    "global_attention_mask": 0,
    "offset_mapping": 0,
    "bbox": 0,
}
"""The fields with an entry for each token, and what pads them; None is the caller's value.

Shapes cannot tell which these are: a decoder's ids may be padded to the same length by chance.
"""
COLUMNS = frozenset(["start_positions", "end_positions"])
"""The fields that name a column of the ids."""


class Encoding:
    """Each row runs from the first to the last token that its mask keeps."""

    def __init__(self, fields: Mapping[str, Any], value: float, side: str | None) -> None:
        if side not in (None, "left", "right"):
            raise ArgumentError(f"padding_side must be 'left' or 'right', not {side!r}")
        if IDS not in fields:
            raise ArgumentError(
                f"expected a list of sequences, or a tokenizer's dict with the key {IDS!r}, but "
                f"the keys are {list(fields)}"
            )
        given = {key: Ragged(fields[key], f"{key} row", 0) for key in PER_TOKEN if key in fields}
        self._widths = widths = given[IDS].lengths
        for key, rows in given.items():
            _require_rows(key, len(rows), len(widths))
            if (unequal := rows.lengths != widths).any():
                row = unequal.argmax()
                raise ShapeError(
                    f"row {row} has {widths[row]} {IDS}, but {rows.lengths[row]} entries of {key}"
                )
        if MASK not in given and widths.min() < widths.max():  # the model must know our padding
            given[MASK] = Ragged([np.ones(width, dtypes.INT) for width in widths], "mask", 0)
        spans = [_span(given[MASK][r]) if MASK in given else (0, n) for r, n in enumerate(widths)]
        self._starts, self._stops = np.array(spans, dtypes.INT).T
        self.lengths = self._stops - self._starts
        before, after = self._starts > 0, (self._stops < widths) & (self.lengths > 0)
        self.left = side == "left" if side else bool(before.any() and not after.any())
        if (self.left or before.any()) and (named := sorted(COLUMNS & set(fields))):
            raise ArgumentError(
                f"{named[0]} counts from the first column, but padding on the left moves the "
                "tokens from batch to batch; tokenize with padding on the right"
            )

        self._tokens = {}
        for key, rows in given.items():
            padding = self._padding(rows, value if (usual := PER_TOKEN[key]) is None else usual)
            self._tokens[key] = Ragged(self.unpadded(rows), f"{key} row", padding)
        self._others = {}
        for key in (key for key in fields if key not in given):
            with located(f"{key} (it is not known to have an entry for each token)"):
                self._others[key] = Samples(dtypes.numeric_array(fields[key]), key)
            _require_rows(key, len(self._others[key]), len(widths))
        self._keys = list(dict.fromkeys([*fields, *given]))

    def __len__(self) -> int:
        return len(self.lengths)

    def _padding(self, rows: Ragged, default: float) -> Any:
        """The number that the tokenizer padded `rows` with, if it did. Some models look for it."""
        row = int((self.lengths < self._widths).argmax())
        if self.lengths[row] == self._widths[row]:
            return default
        return rows[row][0 if self._starts[row] else -1].flat[0]

    def unpadded(self, rows: Ragged) -> list[np.ndarray]:
        """`rows`, where each that is as long as the given ids loses the same padding as they."""
        return [
            rows[row][start:stop] if rows.lengths[row] == self._widths[row] else rows[row]
            for row, (start, stop) in enumerate(zip(self._starts, self._stops, strict=True))
        ]

    def padded(self, rows: np.ndarray, steps: int) -> dict[str, Any]:
        return {
            key: self._tokens[key].padded(rows, steps, left=self.left)
            if key in self._tokens
            else self._others[key][rows]
            for key in self._keys
        }


def _span(mask: np.ndarray) -> tuple[int, int]:
    if mask.ndim != 1 or not ((mask == 0) | (mask == 1)).all():
        raise ArgumentError(f"{MASK} must hold one 0 or 1 for each token")
    (kept,) = mask.nonzero()
    return (kept[0], kept[-1] + 1) if len(kept) else (0, 0)


def _require_rows(key: str, count: int, expected: int) -> None:
    if count != expected:
        raise ShapeError(f"{IDS} has {expected} rows, but {key} has {count}")
