"""The server's side of secure aggregation, federated statistics and differential privacy."""
