"""Facts about a trace: totals, groups, scopes, devices, and the parts of each request."""
