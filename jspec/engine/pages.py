"""The pool of cache pages."""

import math

GONE = -1  # Stands for a page that was given back.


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
            if (page := pages.pop()) != GONE:
                self.free.append(page)

    def trim(self, pages: list[int], position: int) -> None:
        """Give back the pages that lie wholly before `position`."""
        for index in reversed(range(position // self.page_size)):
            if pages[index] == GONE:
                break
            self.free.append(pages[index])
            pages[index] = GONE
