"""Read-only views of a server's state, shared by the CLI, the dashboard and Prometheus."""
