"""Side-by-side timings. `make benchmark` runs them; docs/performance.md has the figures."""
