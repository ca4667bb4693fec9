"""What a server provides to an asynchronous job: the cluster's members and a durable buffer."""

from mec_server.jobs.dependencies import JobDependencies
from mec_server.rounds.asynchronous import AsyncDependencies
from mec_server.rounds.checkpoint import Checkpoint
from mec_server.storage.update_buffer_store import FileUpdateBufferStore


def create_async_dependencies(
    model_id: str, checkpoint: Checkpoint, dependencies: JobDependencies
) -> AsyncDependencies:
    job, checkpoint_store = checkpoint.plan.job, dependencies.checkpoint_store

    def count_servers() -> int:
        return 1 + len(dependencies.peer_directory.get_live_peers())

    epoch = checkpoint_store.get_rollback_epoch(job.name)
    history_id = f"{checkpoint.plan.id} {checkpoint.report.opened} {epoch}"
    store = FileUpdateBufferStore(checkpoint_store.get_buffer_directory(model_id), history_id)
    presence = dependencies.get_presence(job.cluster)
    return AsyncDependencies(presence.list_enrolled_devices, count_servers, store)
