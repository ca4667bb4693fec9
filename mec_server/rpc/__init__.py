"""gRPC server set-up: ports, call limits and authorisation."""
