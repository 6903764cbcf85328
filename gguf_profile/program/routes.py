"""The orders in which a loader may read a model, so that what it reads next can be told from where it is."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from gguf_profile.errors import ProfileError
from gguf_profile.model.table import ModelFile
from gguf_profile.storage.read_ahead import Piece, pieces_of


class Route:
    """Visits every byte once. A distance counts along the route, and a position through the files."""

    def __init__(self, spans: Sequence[Piece], files: Sequence[ModelFile]) -> None:
        starts = [0, *itertools.accumulate(file.bytes for file in files)]
        self._spans = spans
        self._distances = [0, *itertools.accumulate(span.bytes for span in spans)]
        self._by_position = sorted((starts[span.file] + span.offset, index) for index, span in enumerate(spans))

    def distance(self, position: int) -> int:
        begin, index = self._by_position[bisect.bisect(self._by_position, (position, len(self._spans))) - 1]
        return self._distances[index] + position - begin

    def pieces(self, begin: int, end: int) -> Iterator[Piece]:
        """Between two distances."""
        for index in range(bisect.bisect(self._distances, begin) - 1, len(self._spans)):
            span, at = self._spans[index], self._distances[index]
            if at >= end:
                return
            yield from pieces_of(span.file, span.offset + max(0, begin - at), min(span.end, span.offset + end - at))


def file_order(files: Sequence[ModelFile]) -> Route:
    return Route([Piece(index, 0, file.bytes) for index, file in enumerate(files)], files)


def largest_first(files: Sequence[ModelFile]) -> Route:
    """As llama.cpp reads for a GPU without mmap: model by model, the headers and then the tensors by size."""
    from gguf_profile.model import read_model

    indices = {file.path: index for index, file in enumerate(files)}
    spans: list[Piece] = []
    while indices:
        path = next(iter(indices))
        try:
            model = read_model(path)
        except ProfileError:
            index = indices.pop(path)
            spans.append(Piece(index, 0, files[index].bytes))
            continue
        # A span runs on to the next tensor, so that padding is on the route too.
        sizes = {(tensor.file, tensor.offset): tensor.bytes for tensor in model.tensors}
        cuts = sorted({*sizes, *((at, edge) for at, file in enumerate(model.files) for edge in (0, file.bytes))})
        parts = [(at, begin, end) for (at, begin), (same, end) in itertools.pairwise(cuts) if at == same]
        for at, begin, end in sorted(parts, key=lambda part: -sizes.get(part[:2], math.inf)):
            if (index_of_file := indices.get(model.files[at].path)) is not None:
                spans.append(Piece(index_of_file, begin, end - begin))
        for file in model.files:
            indices.pop(file.path, None)
    return Route(spans, files)
