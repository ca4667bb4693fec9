"""A lower bound on round time: gRPC streams over TLS that only echo four bits per parameter."""

import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from benchmarks.harness.workload import BASELINE_ADDRESS, Workload, count_parameters, log_event

CHUNK_BYTES = 1 << 20


def create_chunks(model_size):
    size = count_parameters(model_size) // 2
    return [bytes(min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES)]


def run_server(directory, settings):
    chunks, device_count = create_chunks(settings.model_size), settings.device_count
    round_barrier = threading.Barrier(device_count, lambda: log_event("round committed"))
    end_barrier = threading.Barrier(device_count + 1)

    def handle_exchange(requests, context):
        for _ in range(settings.round_count):
            yield from chunks
            for _ in chunks:
                next(requests)
            round_barrier.wait()
        end_barrier.wait()

    server = grpc.server(ThreadPoolExecutor(device_count))
    handlers = {"Exchange": grpc.stream_stream_rpc_method_handler(handle_exchange)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", handlers)])
    key, certificate = ((directory / name).read_bytes() for name in ("tls.key", "tls.crt"))
    server.add_secure_port(BASELINE_ADDRESS, grpc.ssl_server_credentials([(key, certificate)]))
    server.start()
    end_barrier.wait()
    server.stop(1).wait()


def run_device(directory, settings, _device_index):
    chunks, send_queue = create_chunks(settings.model_size), queue.SimpleQueue()
    credentials = grpc.ssl_channel_credentials((directory / "tls.crt").read_bytes())
    channel = grpc.secure_channel(BASELINE_ADDRESS, credentials)
    exchange = channel.stream_stream("/echo/Exchange")
    stream = exchange(iter(send_queue.get, None), wait_for_ready=True)
    for received_count, _ in enumerate(stream, 1):
        if received_count % len(chunks) == 0:
            for chunk in chunks:
                send_queue.put(chunk)


if __name__ == "__main__":
    role, directory, settings_json, *arguments = sys.argv[1:]
    run_role = {"server": run_server, "device": run_device}[role]
    run_role(Path(directory), Workload.from_json(settings_json), *arguments)
