"""The pool of cache pages."""

import math


class PagePool:
    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self.free = list(reversed(range(num_pages)))

    def shortfall(self, pages: list[int], tokens: int) -> int:
        """How many more pages than `pages` it takes to hold `tokens`."""
        return max(math.ceil(tokens / self.page_size) - len(pages), 0)

    def resize(self, pages: list[int], tokens: int) -> None:
        """Grow or shrink `pages`, in place, to just hold `tokens`."""
        wanted = math.ceil(tokens / self.page_size)
        while len(pages) < wanted:
            pages.append(self.free.pop())
        while len(pages) > wanted:
            self.free.append(pages.pop())
