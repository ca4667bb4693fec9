"""The gRPC services of `proto/`. `rpc/` authorises each call before it reaches a method here."""
