"""The HTML report and its figures, drawn from result datasets alone. `page.SECTIONS` lists what it can show."""

from typing import Any

Results = dict[str, list[Any]]
"""The results of one page, by the name of their section."""
