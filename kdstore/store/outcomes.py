"""Makes several writes in one commit, so that each fails alone, and notes the outcome of each."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kdstore.errors import REFUSALS, BusyError
from kdstore.store.futures import Write
from kdstore.store.turn import Turn

if TYPE_CHECKING:
    from kdstore.write.editor import Editor

_MOST_FAILURES_IN_A_ROW = 8  # of single writes; the cause is then none of theirs


def make_one(turn: Turn, write: Write) -> Any:
    """Make one write in a commit of its own, and return its result."""

    def commit(editor: "Editor") -> Any:
        result = write.make(editor, write.argument)
        editor.commit()
        return result

    return turn.run(commit)


def make_all(new_turn: Callable[[], Turn], take: Callable[[], list[Write]]) -> bool:
    """Make the writes that `take` gives. Returns False, without calling it, if the lock is not had in time.

    One write may be to blame for a commit that fails. So if that surely changed nothing, halves are tried in turn.
    """
    parts, failures, has_begun = [take], 0, False
    while parts:
        part, turn = parts.pop(), None
        try:
            (turn := new_turn()).run(partial(_commit, part))
            failures = 0
        except BaseException as failure:
            if isinstance(failure, BusyError) and not (has_begun or (turn and turn.has_begun)):
                return False
            writes, may_retry = part(), turn is not None and turn.has_left_no_commit
            if may_retry and len(writes) > 1:
                parts += writes[len(writes) // 2 :].copy, writes[: len(writes) // 2].copy
            else:
                failures += 1
                while parts and (failures == _MOST_FAILURES_IN_A_ROW or not may_retry):
                    writes = writes + parts.pop()()
                for write in writes:
                    write.note(failure=failure)
        has_begun = True
    return True


def _commit(take: Callable[[], list[Write]], editor: "Editor") -> None:
    for write in take():
        try:
            write.note(write.make(editor, write.argument))
        except REFUSALS as refusal:
            write.note(failure=refusal.with_traceback(None))
    editor.commit()
