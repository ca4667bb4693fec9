"""The standard gRPC health service. It reveals only liveness, so it requires no role."""

from dataclasses import dataclass

import grpc
from grpc_health.v1 import health_pb2 as pb  # type: ignore[import-untyped]
from grpc_health.v1 import health_pb2_grpc

from mec_server.monitoring.liveness import LivenessMonitor


@dataclass(frozen=True)
class HealthService(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Leaves `Watch` unimplemented: its endless calls would let any client use every call slot."""

    liveness: LivenessMonitor

    def add_to_server(self, server: grpc.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self, server)

    def Check(
        self, request: pb.HealthCheckRequest, context: grpc.ServicerContext
    ) -> pb.HealthCheckResponse:
        if request.service:
            context.abort(grpc.StatusCode.NOT_FOUND, "only the empty service name is supported")
        status = "SERVING" if self.liveness.is_healthy else "NOT_SERVING"
        return pb.HealthCheckResponse(status=status)
