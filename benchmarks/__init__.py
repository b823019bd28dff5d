"""Side-by-side measurements. `make bench` runs them all; docs/performance.md has the method."""
