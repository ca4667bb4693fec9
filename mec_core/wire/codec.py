"""Conversion of requests and replies to and from the frames of agent.proto."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import numpy as np

from mec_core.base_model import FrozenModel
from mec_core.data.schema import MAX_CLASSES, DataSummary, Schema
from mec_core.deployment import ModelCheckReply, ModelInstruction, ServingStatus
from mec_core.errors import ProtocolError
from mec_core.job.config import Job
from mec_core.job.plan import Plan, TensorSpecs
from mec_core.messages import (
    BackboneChunk,
    BackboneProgress,
    DeploymentRequest,
    DescribeRequest,
    EvaluateRequest,
    EvaluationReply,
    MeasureRequest,
    ModelTransfer,
    QueryResponse,
    Refusal,
    Reply,
    Request,
    ResourceUsage,
    TrainRequest,
    Update,
)
from mec_core.privacy.queries import SumQuery
from mec_core.privacy.secagg.messages import (
    AdvertiseKeysRequest,
    EncryptedShares,
    MaskingParameters,
    PublicKeys,
    RevealedShares,
    ShareKeysRequest,
    UnmaskRequest,
)
from mec_core.reasons import Reason
from mec_core.tasks.metric_counts import MetricCounts
from mec_core.tensors.compression import EncodedVector
from mec_core.validation import sanitise_text
from mec_core.wire.chunks import Frame, encode_vector_header, serialise_frames
from mec_core.wire.v1 import agent_pb2 as pb

_ModelT = TypeVar("_ModelT", bound=FrozenModel)

# The messages that consist of one JSON document, by the frame field that contains it.
_TYPE_BY_JSON_FIELD: dict[str, type[FrozenModel]] = {
    "poll_json": SumQuery,
    "measure_json": MeasureRequest,
    "usage_json": ResourceUsage,
    "advertise_json": AdvertiseKeysRequest,
    "deal_json": ShareKeysRequest,
    "unmask_json": UnmaskRequest,
    "summary_json": DataSummary,
    "blueprint_json": TensorSpecs,
    "offer_json": PublicKeys,
    "envelopes_json": EncryptedShares,
    "shares_json": RevealedShares,
    "check_json": ModelCheckReply,
    "serving_json": ServingStatus,
}
_JSON_FIELD_BY_TYPE = {model_type: field for field, model_type in _TYPE_BY_JSON_FIELD.items()}


def encode_request(call_id: int, request: Request, allows_deflate: bool = False) -> Iterator[bytes]:
    """Return the serialised frames of `request`. `allows_deflate` also applies to its reply."""
    frame = pb.ServerFrame(call=call_id, allows_deflate=allows_deflate)
    vectors: Sequence[EncodedVector] = ()
    match request:
        case DescribeRequest(job, schema):
            frame.describe.job_json = job.to_wire_json()
            frame.describe.schema_json = _encode_optional(schema)
        case TrainRequest(round_number, model, step_fraction, encrypted_shares):
            frame.train.round, frame.train.effort = round_number, step_fraction
            frame.train.model.CopyFrom(_encode_model_transfer(model))
            frame.train.envelopes_json = _encode_optional(encrypted_shares)
            vectors = model.vectors
        case EvaluateRequest(round_number, model, is_final):
            frame.evaluate.round, frame.evaluate.final = round_number, is_final
            frame.evaluate.model.CopyFrom(_encode_model_transfer(model))
            vectors = model.vectors
        case DeploymentRequest(instruction, model):
            frame.deployment.instruction_json = instruction.to_wire_json()
            frame.deployment.model.CopyFrom(_encode_model_transfer(model))
            vectors = model.vectors
        case BackboneChunk(name, size, offset, data):
            message = pb.BackboneChunk(name=name, size=size, offset=offset, data=data)
            frame.backbone_chunk.CopyFrom(message)
        case FrozenModel():
            setattr(frame, _JSON_FIELD_BY_TYPE[type(request)], request.to_wire_json())
    return serialise_frames(frame, vectors, allows_deflate)


def decode_request(first_frame: pb.ServerFrame, vector: EncodedVector | None) -> Request:
    """Return the request of `first_frame`, given the `vector` that its chunks assembled to."""
    match first_frame.WhichOneof("body"):
        case "describe":
            job = _parse_json(Job, first_frame.describe.job_json)
            return DescribeRequest(job, _parse_optional(Schema, first_frame.describe.schema_json))
        case "train":
            train = first_frame.train
            model = _decode_model_transfer(train.model, vector)
            encrypted_shares = _parse_optional(MaskingParameters, train.envelopes_json)
            return TrainRequest(train.round, model, train.effort, encrypted_shares)
        case "evaluate":
            evaluate = first_frame.evaluate
            model = _decode_model_transfer(evaluate.model, vector)
            return EvaluateRequest(evaluate.round, model, evaluate.final)
        case "deployment":
            instruction = _parse_json(ModelInstruction, first_frame.deployment.instruction_json)
            model = _decode_model_transfer(first_frame.deployment.model, vector)
            return DeploymentRequest(instruction, model)
        case "backbone_chunk":
            chunk = first_frame.backbone_chunk
            return BackboneChunk(chunk.name, chunk.size, chunk.offset, chunk.data)
        case str(field) if field in _TYPE_BY_JSON_FIELD:
            return cast(Request, _parse_json_field(first_frame, field))
    raise ProtocolError("unknown request type; upgrade the agent")


def encode_reply(call_id: int, reply: Reply, allows_deflate: bool = False) -> Iterator[bytes]:
    """Return the serialised frames of `reply`. Contributor names are not sent."""
    frame = pb.AgentFrame(call=call_id)
    vectors: Sequence[EncodedVector] = ()
    match reply:
        case Update():
            update = pb.Update(
                round=reply.round_number,
                base=reply.base_digest,
                examples=reply.example_count,
                delta=encode_vector_header(reply.delta),
                epsilon=reply.epsilon,
                train_loss=reply.train_loss,
                read_seconds=reply.read_seconds,
                classes=reply.class_indices,
            )
            frame.update.CopyFrom(update)
            vectors = [reply.delta]
        case QueryResponse(words, epsilon):
            frame.summand.CopyFrom(pb.Summand(words=encode_vector_header(words), epsilon=epsilon))
            vectors = [words]
        case EvaluationReply(meta_counts, personal_counts):
            frame.scores.meta_json = meta_counts.to_wire_json()
            frame.scores.personal_json = personal_counts.to_wire_json()
        case BackboneProgress(offset):
            frame.backbone_progress.CopyFrom(pb.BackboneProgress(offset=offset))
        case Refusal(reason):
            frame.refusal.CopyFrom(pb.Refusal(code=reason.code.value, detail=reason.detail))
        case FrozenModel():
            setattr(frame, _JSON_FIELD_BY_TYPE[type(reply)], reply.to_wire_json())
    return serialise_frames(frame, vectors, allows_deflate)


def decode_reply(first_frame: pb.AgentFrame, vector: EncodedVector | None, sender: str) -> Reply:
    """Return the reply of `first_frame`. `sender` must come from the device's certificate."""
    match first_frame.WhichOneof("body"):
        case "update" if vector is not None:
            return _decode_update(first_frame.update, vector, sender)
        case "backbone_progress":
            return BackboneProgress(first_frame.backbone_progress.offset)
        case "summand" if vector is not None:
            return QueryResponse(vector, first_frame.summand.epsilon)
        case "scores":
            return EvaluationReply(
                _parse_json(MetricCounts, first_frame.scores.meta_json),
                _parse_json(MetricCounts, first_frame.scores.personal_json),
            )
        case "refusal":
            code, detail = first_frame.refusal.code, first_frame.refusal.detail
            return Refusal(Reason.from_wire(sanitise_text(code), sanitise_text(detail)))
        case str(field) if field in _TYPE_BY_JSON_FIELD:
            return cast(Reply, _parse_json_field(first_frame, field))
    raise ProtocolError("the frame contains no known type of reply")


def _decode_update(message: pb.Update, delta: EncodedVector, sender: str) -> Update:
    """Drop invalid measurements. The update's own values are validated by the round."""
    has_loss = message.HasField("train_loss") and math.isfinite(message.train_loss)
    return Update(
        round_number=message.round,
        base_digest=message.base,
        contributors=frozenset({sender}),
        example_count=message.examples,
        delta=delta,
        epsilon=message.epsilon,
        train_loss=message.train_loss if has_loss else None,
        read_seconds=message.read_seconds if 0 < message.read_seconds < math.inf else 0.0,
        class_indices=tuple(message.classes[:MAX_CLASSES]),
    )


def _encode_optional(model: FrozenModel | None) -> bytes:
    return b"" if model is None else model.to_wire_json()


def _parse_json(model_type: type[_ModelT], json_bytes: bytes) -> _ModelT:
    return model_type.parse(json_bytes, f"the received {model_type.__name__}", ProtocolError)


def _parse_optional(model_type: type[_ModelT], json_bytes: bytes) -> _ModelT | None:
    return _parse_json(model_type, json_bytes) if json_bytes else None


def _parse_json_field(frame: Frame, field: str) -> FrozenModel:
    return _parse_json(_TYPE_BY_JSON_FIELD[field], getattr(frame, field))


def _encode_model_transfer(model: ModelTransfer) -> pb.MetaModel:
    return pb.MetaModel(
        plan_id=model.plan_id,
        digest=model.digest,
        base=model.base_digest,
        values=encode_vector_header(model.values) if model.values is not None else None,
        plan_json=_encode_optional(model.plan),
        extra_delta_count=len(model.earlier_deltas),
    )


def _decode_model_transfer(message: pb.MetaModel, vector: EncodedVector | None) -> ModelTransfer:
    plan = _parse_optional(Plan, message.plan_json)
    earlier_deltas: list[EncodedVector] = []
    if vector is not None and message.extra_delta_count:
        parts = np.split(vector.data, message.extra_delta_count + 1)
        *earlier_deltas, vector = [EncodedVector(vector.encoding, vector.size, p) for p in parts]
    return ModelTransfer(
        message.plan_id, message.digest, message.base, vector, plan, tuple(earlier_deltas)
    )
