from loramux.api.rest.exchange import Query
from loramux.api.validation import Int32


class PageQuery(Query):
    page_size: Int32 | None = None
    """Default 100, at most 1,000."""
    page_token: str | None = None
    """The `next_page_token` of the page before."""
