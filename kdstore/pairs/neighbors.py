"""The nearest other records of every record, in the order of the tree."""

from collections.abc import Iterator

import numpy as np

from kdstore import budget
from kdstore.jit.structs import quick_to_fill
from kdstore.pairs.packets import Answers, Packet, answer_leaves, is_worth_trying, new_packet
from kdstore.pairs.sharing import threads_for
from kdstore.pairs.trees import Job, Tree
from kdstore.query.neighbors import nearest
from kdstore.query.retrieval import records_of
from kdstore.query.scope import Scope
from kdstore.records import string_ids
from kdstore.results import Array, Floats, Ints, Neighborhoods, Neighbors, Progress
from kdstore.threads import in_parallel

_BYTES_A_NEIGHBOR = 32  # as it is found, and as it is given out
_MOST_IN_A_CHUNK = 2**16
_LEAST_FOR_THREADS = 1000


def neighborhoods(job: Job, scope: Scope, k: int, with_points: bool) -> Iterator[Neighborhoods]:
    if not scope.tree.header.count:
        return
    # The searches may turn to a tree of their own, so the records come through another scope.
    source = job.enter_context(Scope(scope.tree.another()))
    source.filter, scope.is_in_order = scope.filter, True
    tree, done = Tree(job, source), 0
    row_bytes = k * (_BYTES_A_NEIGHBOR + with_points * 3 * 8 * tree.layout.dim) + 8 * tree.layout.dim
    step = min(max(1, budget.FOUND.of(job.memory) // row_bytes), _MOST_IN_A_CHUNK)
    packets = [new_packet(tree, k * is_worth_trying(tree, k)) for _ in range(threads_for(tree))]
    for part in tree.parts(step):
        answers = _try_packets(tree, packets, part, with_points)
        for some in (slice(start, start + step) for start in range(0, len(answers.ids), step)):
            found = _complete(scope, answers, some, k, with_points)
            job.progress(Progress("neighbors", done := done + len(found.ids), tree.chosen))
            yield found


def _try_packets(tree: Tree, packets: list[Packet], part: int, with_points: bool) -> Answers:
    cells, k, dim = tree.cells[part : tree.cells["end"][part]], packets[0].k, tree.layout.dim
    count, rows = int(cells["chosen"][0]), np.append(0, (cells["chosen"] * (cells["page"] > 0)).cumsum())
    answers = Answers(np.empty(count, np.int64), np.empty((count, dim)), np.zeros(count, np.uint8), k)
    answers.set(distances=quick_to_fill((count, k)), neighbors=quick_to_fill((count, k), np.int64))
    answers.set(has_points=with_points, points=quick_to_fill((count * with_points, k, dim)))

    def work(thread: int) -> None:
        start, stop = (len(cells) * each // len(packets) for each in (thread, thread + 1))
        answer_leaves(tree.layout.space, packets[thread], answers, part + start, part + stop, rows.item(start))

    in_parallel(work, range(len(packets)), len(packets) if count > _LEAST_FOR_THREADS else 1, None)
    return answers


def _complete(scope: Scope, answers: Answers, some: slice, k: int, with_points: bool) -> Neighborhoods:
    """Answer the rows that packets have not, with the usual search."""
    own, centres, points = answers.ids[some], answers.centres[some], None
    if not answers.k:
        distances, ids = nearest(scope, centres, k, excluded=own)
        points = _points_of(scope, ids) if with_points else None
    else:
        distances, ids, points = answers.distances[some], answers.neighbors[some], answers.points[some]
        if len(rest := np.flatnonzero(answers.is_sure[some] == 0)):
            distances[rest], ids[rest] = nearest(scope, centres[rest], k, excluded=own[rest])
            if with_points:
                points[rest] = _points_of(scope, ids[rest])
    own, ids = string_ids.public(scope.reader, own), string_ids.public(scope.reader, ids)
    return Neighborhoods(own, Neighbors(distances, ids), *((points, centres) if with_points else (None, None)))


def _points_of(scope: Scope, ids: Ints) -> Floats:
    """Each record is fetched once. The padding, which sorts first, gets NaN."""
    distinct, places = np.unique(ids, return_inverse=True)
    layout, is_padded = scope.reader.layout, int(distinct[0] < 0)
    points: Array = np.full((len(distinct), layout.dim), np.nan)
    points[is_padded:] = layout.space.to_given(records_of(scope.reader, distinct[is_padded:], False).points)
    return points.take(places.reshape(ids.shape), axis=0)
