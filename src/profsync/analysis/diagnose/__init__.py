"""Names the causes of slowness. docs/reference/how-it-decides.md follows a trace through this package."""
