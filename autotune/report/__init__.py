"""Results for people and programs: tables, JSON, CSV, Markdown, metrics and the page."""
