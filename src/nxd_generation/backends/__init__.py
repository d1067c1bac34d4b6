"""Where the graphs run. Vendor imports stay in this package."""
