"""A server's HTTP endpoints: the read-only dashboard, /metrics and /healthz."""
