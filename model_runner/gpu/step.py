"""What a captured step reads about its batch: counts, each row's place, and the pieces of attention to compute.

A graph is captured for a bucket, the most rows that it can take. Its kernels read the true counts from here, so
the rows that pad a bucket cost next to nothing, and never reach the pool.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_runner.batch import Batch, Ints, runs
from scheduler.plan import PAGE_TOKENS

SPLIT_PAGES = 4  # attention is summed apart for each run of this many pages, and the runs are merged in order
PIECE_FIELDS = 8


@dataclass
class Rows:
    values: Tensor  # [bucket, width]
    count: Tensor  # how many of them this step uses
    # For a residual: a product that the next norm adds to it on its way, after norming it if it has a gain.
    addend: Tensor | None = None  # [bucket, terms * width]
    addend_gain: Tensor | None = None


@dataclass(frozen=True)
class AttentionShape:
    tile_tokens: int  # how many tokens' queries fit one tile
    lanes: int  # how many pieces the card runs at once
    partials: int  # how many (row, split) results there is room for


@dataclass(frozen=True)
class Pieces:
    """The attention work of the layers that have one window."""

    count: Tensor
    pieces: Tensor  # [piece, PIECE_FIELDS], as `plan_attention` gives them
    merge_count: Tensor
    merges: Tensor  # [merge, 4]


class StepInputs:
    """One bucket's views of one buffer, which one copy from the host fills."""

    def __init__(
        self, bucket: int, windows: tuple[int | None, ...], shape: AttentionShape, device: torch.device
    ) -> None:
        self.bucket, self._windows, self._shape = bucket, list(dict.fromkeys(windows)), shape
        # Small steps must not pay for copying room that only long contexts use.
        self._most_splits = min(shape.partials, 128 * bucket)
        sizes = [1, 1, bucket, bucket, bucket]
        sizes += [1, PIECE_FIELDS * (bucket + self._most_splits), 1, 4 * bucket] * len(self._windows)
        self._starts = np.cumsum([0, *(-(-size // 4) * 4 for size in sizes)]).tolist()  # each on 16 bytes
        self._buffer = torch.zeros(self._starts[-1], dtype=torch.int32, device=device)
        parts = self._buffer.tensor_split(self._starts[1:-1])
        self.row_count, self.output_count, self.slots, self.positions, self.output_rows = parts[:5]
        self.pieces = {window: Pieces(*parts[5 + 4 * i : 9 + 4 * i]) for i, window in enumerate(self._windows)}

    def load(self, batch: Batch) -> None:
        parts: list[Any] = [[len(batch.slots)], [len(batch.output_rows)], batch.slots, batch.positions]
        parts.append(batch.output_rows)
        for window in self._windows:
            pieces, merges = plan_attention(batch, window, self._shape, self._most_splits)
            parts += [[len(pieces)], pieces.ravel(), [len(merges)], merges.ravel()]
        self._buffer.copy_(stage(parts, self._starts, self._buffer.device), non_blocking=True)


def stage(parts: list[Any], starts: list[int], device: torch.device) -> Tensor:
    """Lay int32 arrays out in pinned memory, from where a copy queues behind the running step instead of waiting.

    torch does not hand such memory out again until the copy is done.
    """
    staged = torch.empty(starts[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    words = staged.numpy()
    for start, part in zip(starts, parts, strict=False):
        words[start : start + len(part)] = part
    return staged


def plan_attention(batch: Batch, window: int | None, shape: AttentionShape, most_splits: int) -> tuple[Ints, Ints]:
    """Cut the chunks into tiles of rows, and the tiles that would keep the card waiting into their splits.

    A piece is (first row, rows, slot, first position, first page, end page, partial, stride). With a partial of -1
    it is a whole tile, and writes its rows' results. Otherwise its row i writes the partial `partial + i * stride`.
    A merge is (row, first partial, partials, 0). Both ways give the same bits.
    """
    tiles = -(-batch.counts // shape.tile_tokens)
    skipped = runs(np.zeros_like(tiles), tiles) * shape.tile_tokens
    rows = batch.first_rows.repeat(tiles) + skipped
    counts = np.minimum(batch.counts.repeat(tiles) - skipped, shape.tile_tokens)
    positions = batch.positions[rows]
    first = np.maximum(positions + 1 - window, 0) // PAGE_TOKENS if window else np.zeros_like(rows)
    end = (positions + counts - 1) // PAGE_TOKENS + 1
    unsplit = np.full_like(rows, -1)
    pieces = np.stack([rows, counts, batch.slots[rows], positions, first, end, unsplit, unsplit], axis=1)

    # A full tile's partials cost about as much as its pages, so it is split only when it is far over a lane's share.
    splits = (end - 1) // SPLIT_PAGES - first // SPLIT_PAGES + 1
    share = (end - first).sum() / shape.lanes
    chosen = np.flatnonzero((splits > 1) & (end - first > share * np.maximum(2 * counts / shape.tile_tokens, 1 / 3)))
    merges: NDArray[Any] = np.empty((0, 4), np.int32)
    if len(chosen):
        chosen = chosen[np.argsort(-splits[chosen])]
        fits = ((splits * counts)[chosen].cumsum() <= shape.partials) & (splits[chosen].cumsum() <= most_splits)
        chosen = chosen[fits]
        parts, merges = _split(pieces[chosen], splits[chosen])
        pieces = np.concatenate([np.delete(pieces, chosen, axis=0), parts])
    return pieces[np.argsort(pieces[:, 4] - pieces[:, 5], kind="stable")], merges  # the longest first


def _split(tiles: Ints, splits: Ints) -> tuple[Ints, Ints]:
    rows, counts, first = tiles[:, 0], tiles[:, 1], tiles[:, 4]
    row_splits = splits.repeat(counts)
    row_partials = row_splits.cumsum(dtype=np.int32) - row_splits
    merges = np.stack([runs(rows, counts), row_partials, row_splits, np.zeros_like(row_splits)], axis=1)
    parts = tiles.repeat(splits, axis=0)
    split_first = runs(first // SPLIT_PAGES, splits) * SPLIT_PAGES
    parts[:, 4] = np.maximum(parts[:, 4], split_first)
    parts[:, 5] = np.minimum(parts[:, 5], split_first + SPLIT_PAGES)
    parts[:, 6] = runs(row_partials[counts.cumsum() - counts], splits)
    parts[:, 7] = splits.repeat(splits)
    return parts, merges
