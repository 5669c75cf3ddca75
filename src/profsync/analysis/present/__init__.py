"""All that a report says and shows: sentences, tables, charts and the page."""
