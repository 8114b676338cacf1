"""The pool of cache pages."""

import math
from collections import OrderedDict

GONE = -1  # Stands for a page that was given back.


class PagePool:
    """A page may have several holders. One with a key keeps its content until it is reused."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self.free = OrderedDict.fromkeys(range(num_pages))
        """In the order of reuse: those without a key, then the longest unused."""
        self.ref_counts = [0] * num_pages
        self.by_key: dict[bytes, int] = {}
        self.drafted: set[int] = set()
        """Those that a lagging drafter has filled too."""
        self._keys: dict[int, bytes] = {}

    def shortfall(self, pages: list[int], tokens: int) -> int:
        """How many more pages than `pages` it takes to hold `tokens`."""
        return max(math.ceil(tokens / self.page_size) - len(pages), 0)

    def resize(self, pages: list[int], tokens: int) -> None:
        """Grow or shrink `pages`, in place, to just hold `tokens`."""
        wanted = math.ceil(tokens / self.page_size)
        while len(pages) < wanted:
            page = next(iter(self.free))
            self.forget(page)
            pages += self.share([page])
        while len(pages) > wanted:
            if (page := pages.pop()) != GONE:
                self._give_back(page)

    def trim(self, pages: list[int], position: int) -> None:
        """Give back the pages that lie wholly before `position`."""
        for index in reversed(range(position // self.page_size)):
            if pages[index] == GONE:
                break
            self._give_back(pages[index])
            pages[index] = GONE

    def share(self, pages: list[int]) -> list[int]:
        """The same pages, for one more holder."""
        for page in pages:
            if page != GONE:
                self.free.pop(page, None)
                self.ref_counts[page] += 1
        return list(pages)

    def name(self, page: int, key: bytes) -> None:
        if self.by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def forget(self, page: int) -> None:
        self.drafted.discard(page)
        if page in self._keys:
            del self.by_key[self._keys.pop(page)]

    def _give_back(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            self.free[page] = None
            self.free.move_to_end(page, last=page in self._keys)
