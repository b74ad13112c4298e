"""One writer's turn at a store: from waiting for the write lock to releasing it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kdstore import pages, write
from kdstore.errors import CorruptStoreError
from kdstore.interrupts import Result, with_cleanup
from kdstore.pages.pool import Pool
from kdstore.precompile import preparing
from kdstore.precompile.work import Work
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout
from kdstore.store.settings import Options

if TYPE_CHECKING:
    from kdstore.write.editor import Editor


class Turn:
    def __init__(
        self, directory: Directory, layout: Layout, pool: Pool, options: Options, kind: Work = Work.EDIT
    ) -> None:
        """`kind` says which kernels the turn may call."""
        self.directory, self._layout, self._pool, self._memory = directory, layout, pool, options.memory
        self._lock, self._kind = directory.lock(options.timeout), kind
        self._editor: Editor | None = None
        self.has_begun = False  # whether it got the lock
        self.has_left_no_commit = False  # whether its work failed, and is sure to have changed nothing

    def run(self, work: "Callable[[Editor], Result]") -> Result:
        """Take the turn, and call `work` with an editor of the newest state."""
        return with_cleanup(lambda: self.use(work, self.begin()), self.end)

    def begin(self) -> "Editor":
        """Compile what is missing, and then wait for the lock. Call `end` afterwards, even if this raises."""
        preparing.prepare(self._kind, self._layout)
        self._lock.acquire()
        self.has_begun = True
        environment = self.directory.environment_for_writer()
        draft = pages.draft.Draft.begin(environment, self._memory)
        reader = pages.reader.take_reader(self._layout, self._pool).attach(environment, draft.snapshot, draft)
        self._editor = editor = write.editor.Editor(reader, draft)
        return editor

    def use(self, work: "Callable[[Editor], Result]", editor: "Editor") -> Result:
        """Call `work`, and prove that whatever it committed went to the store that is at the path."""
        base = editor.draft.snapshot
        try:
            result = work(editor)
        except BaseException as error:
            self.has_left_no_commit = editor.draft.environment.is_unchanged_since(base)
            if isinstance(error, pages.reader.DamagedPageError):
                raise CorruptStoreError(editor.reader.explain(error)) from None
            raise
        if editor.draft.snapshot is not base:
            self.directory.require_current(editor.draft.environment)
        return result

    def end(self) -> None:
        if (editor := self._editor) is not None:
            editor.draft.close()
            self._editor = None
            editor.reader.release()
        self._lock.release()
