"""The report: one page, with its charts, that works offline."""
