"""Names the causes of slowness. docs/how-it-decides.md follows a trace through this package."""
