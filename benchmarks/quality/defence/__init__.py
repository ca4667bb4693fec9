"""The defence's benchmark. docs/defence-benchmark.md gives its method and figures."""
