"""Which pages of the KV cache are whose, and the prefix cache. Integers only.

A full page is named by a hash of everything up to its end, starting from the tenant and the adapter's digest.
When nobody uses it, it keeps its name until the room is needed, so a later request with the same start finds it.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

Owner = tuple[str, str | None]  # tenant and digest
PageName = tuple[Owner, bytes]


def name_pages(
    names: list[PageName], owner: Owner, ids: Sequence[int], tokens: int, page_tokens: int
) -> None:
    """Extends `names` to cover the full pages of the first `tokens` of `ids`."""
    for start in range(len(names) * page_tokens, tokens - page_tokens + 1, page_tokens):
        content = (names[-1][1] if names else b"") + array("q", ids[start : start + page_tokens]).tobytes()
        names.append((owner, hashlib.sha256(content).digest()))


class PagePool:
    def __init__(self, pages: int, page_tokens: int) -> None:
        self.size, self.page_tokens = pages, page_tokens
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and unused, the longest unused first
        self._users = [0] * pages
        self._pages: dict[PageName, int] = {}
        self._names: dict[int, PageName] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def take(self) -> int:
        if not self._blank:
            self._unname(next(iter(self._idle)))
        page = self._blank.pop()
        self._users[page] = 1
        return page

    def share(self, names: Iterable[PageName]) -> list[int]:
        """Takes the stored pages for as long a start of `names` as there is."""
        pages = []
        for name in names:
            if (page := self._pages.get(name)) is None:
                break
            self._users[page] += 1
            self._idle.pop(page, None)
            pages.append(page)
        return pages

    def publish(self, page: int, name: PageName) -> None:
        if name not in self._pages and page not in self._names:
            self._pages[name], self._names[page] = page, name

    def release(self, pages: Sequence[int]) -> None:
        # A sequence's end is reused before its start, which more requests share.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0:
                if page in self._names:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def forget(self, matches: Callable[[Owner], bool]) -> None:
        for page in [page for page, (owner, _) in self._names.items() if matches(owner)]:
            self._unname(page)

    def _unname(self, page: int) -> None:
        del self._pages[self._names.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)
