from mec_core.wire.v1 import enrolment_pb2 as _enrolment_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ServerFrame(_message.Message):
    __slots__ = ("call", "welcome", "renewal", "rest", "describe", "train", "evaluate", "poll_json", "advertise_json", "deal_json", "unmask_json", "measure_json", "backbone_chunk", "diagnose", "deployment", "resume", "acknowledged_call", "chunk", "payload_bytes", "offset", "payload_id", "is_deflated", "allows_deflate")
    CALL_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    RENEWAL_FIELD_NUMBER: _ClassVar[int]
    REST_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    TRAIN_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_FIELD_NUMBER: _ClassVar[int]
    POLL_JSON_FIELD_NUMBER: _ClassVar[int]
    ADVERTISE_JSON_FIELD_NUMBER: _ClassVar[int]
    DEAL_JSON_FIELD_NUMBER: _ClassVar[int]
    UNMASK_JSON_FIELD_NUMBER: _ClassVar[int]
    MEASURE_JSON_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_CHUNK_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSE_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_CALL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_ID_FIELD_NUMBER: _ClassVar[int]
    IS_DEFLATED_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_DEFLATE_FIELD_NUMBER: _ClassVar[int]
    call: int
    welcome: Welcome
    renewal: Renewal
    rest: Rest
    describe: Describe
    train: Train
    evaluate: Evaluate
    poll_json: bytes
    advertise_json: bytes
    deal_json: bytes
    unmask_json: bytes
    measure_json: bytes
    backbone_chunk: BackboneChunk
    diagnose: Diagnose
    deployment: Deployment
    resume: Resume
    acknowledged_call: int
    chunk: bytes
    payload_bytes: int
    offset: int
    payload_id: str
    is_deflated: bool
    allows_deflate: bool
    def __init__(self, call: _Optional[int] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ..., renewal: _Optional[_Union[Renewal, _Mapping]] = ..., rest: _Optional[_Union[Rest, _Mapping]] = ..., describe: _Optional[_Union[Describe, _Mapping]] = ..., train: _Optional[_Union[Train, _Mapping]] = ..., evaluate: _Optional[_Union[Evaluate, _Mapping]] = ..., poll_json: _Optional[bytes] = ..., advertise_json: _Optional[bytes] = ..., deal_json: _Optional[bytes] = ..., unmask_json: _Optional[bytes] = ..., measure_json: _Optional[bytes] = ..., backbone_chunk: _Optional[_Union[BackboneChunk, _Mapping]] = ..., diagnose: _Optional[_Union[Diagnose, _Mapping]] = ..., deployment: _Optional[_Union[Deployment, _Mapping]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., acknowledged_call: _Optional[int] = ..., chunk: _Optional[bytes] = ..., payload_bytes: _Optional[int] = ..., offset: _Optional[int] = ..., payload_id: _Optional[str] = ..., is_deflated: bool = ..., allows_deflate: bool = ...) -> None: ...

class AgentFrame(_message.Message):
    __slots__ = ("call", "hello", "heartbeat", "summary_json", "update", "scores", "refusal", "blueprint_json", "summand", "offer_json", "envelopes_json", "shares_json", "usage_json", "backbone_progress", "diagnosis_json", "check_json", "serving_json", "stored_payload", "chunk", "payload_bytes", "offset", "is_deflated")
    CALL_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_JSON_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    BLUEPRINT_JSON_FIELD_NUMBER: _ClassVar[int]
    SUMMAND_FIELD_NUMBER: _ClassVar[int]
    OFFER_JSON_FIELD_NUMBER: _ClassVar[int]
    ENVELOPES_JSON_FIELD_NUMBER: _ClassVar[int]
    SHARES_JSON_FIELD_NUMBER: _ClassVar[int]
    USAGE_JSON_FIELD_NUMBER: _ClassVar[int]
    BACKBONE_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSIS_JSON_FIELD_NUMBER: _ClassVar[int]
    CHECK_JSON_FIELD_NUMBER: _ClassVar[int]
    SERVING_JSON_FIELD_NUMBER: _ClassVar[int]
    STORED_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    IS_DEFLATED_FIELD_NUMBER: _ClassVar[int]
    call: int
    hello: Hello
    heartbeat: Heartbeat
    summary_json: bytes
    update: Update
    scores: Scores
    refusal: Refusal
    blueprint_json: bytes
    summand: Summand
    offer_json: bytes
    envelopes_json: bytes
    shares_json: bytes
    usage_json: bytes
    backbone_progress: BackboneProgress
    diagnosis_json: bytes
    check_json: bytes
    serving_json: bytes
    stored_payload: StoredPayload
    chunk: bytes
    payload_bytes: int
    offset: int
    is_deflated: bool
    def __init__(self, call: _Optional[int] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., summary_json: _Optional[bytes] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., scores: _Optional[_Union[Scores, _Mapping]] = ..., refusal: _Optional[_Union[Refusal, _Mapping]] = ..., blueprint_json: _Optional[bytes] = ..., summand: _Optional[_Union[Summand, _Mapping]] = ..., offer_json: _Optional[bytes] = ..., envelopes_json: _Optional[bytes] = ..., shares_json: _Optional[bytes] = ..., usage_json: _Optional[bytes] = ..., backbone_progress: _Optional[_Union[BackboneProgress, _Mapping]] = ..., diagnosis_json: _Optional[bytes] = ..., check_json: _Optional[bytes] = ..., serving_json: _Optional[bytes] = ..., stored_payload: _Optional[_Union[StoredPayload, _Mapping]] = ..., chunk: _Optional[bytes] = ..., payload_bytes: _Optional[int] = ..., offset: _Optional[int] = ..., is_deflated: bool = ...) -> None: ...

class Vector(_message.Message):
    __slots__ = ("encoding", "size", "table_bytes")
    class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ENCODING_UNSPECIFIED: _ClassVar[Vector.Encoding]
        FLOAT32: _ClassVar[Vector.Encoding]
        INT8: _ClassVar[Vector.Encoding]
        SPARSE: _ClassVar[Vector.Encoding]
        WORDS: _ClassVar[Vector.Encoding]
        INT4: _ClassVar[Vector.Encoding]
    ENCODING_UNSPECIFIED: Vector.Encoding
    FLOAT32: Vector.Encoding
    INT8: Vector.Encoding
    SPARSE: Vector.Encoding
    WORDS: Vector.Encoding
    INT4: Vector.Encoding
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    encoding: Vector.Encoding
    size: int
    table_bytes: int
    def __init__(self, encoding: _Optional[_Union[Vector.Encoding, str]] = ..., size: _Optional[int] = ..., table_bytes: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "version", "call", "stored_payload")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    STORED_PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    version: str
    call: int
    stored_payload: StoredPayload
    def __init__(self, protocol: _Optional[int] = ..., version: _Optional[str] = ..., call: _Optional[int] = ..., stored_payload: _Optional[_Union[StoredPayload, _Mapping]] = ...) -> None: ...

class StoredPayload(_message.Message):
    __slots__ = ("id", "byte_count")
    ID_FIELD_NUMBER: _ClassVar[int]
    BYTE_COUNT_FIELD_NUMBER: _ClassVar[int]
    id: str
    byte_count: int
    def __init__(self, id: _Optional[str] = ..., byte_count: _Optional[int] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("call", "offset")
    CALL_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    call: int
    offset: int
    def __init__(self, call: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class StoredReply(_message.Message):
    __slots__ = ("frames",)
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, frames: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("server", "endpoints", "dismissals")
    SERVER_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    DISMISSALS_FIELD_NUMBER: _ClassVar[int]
    server: str
    endpoints: _containers.RepeatedCompositeFieldContainer[_enrolment_pb2.Endpoint]
    dismissals: _containers.RepeatedCompositeFieldContainer[_enrolment_pb2.Dismissal]
    def __init__(self, server: _Optional[str] = ..., endpoints: _Optional[_Iterable[_Union[_enrolment_pb2.Endpoint, _Mapping]]] = ..., dismissals: _Optional[_Iterable[_Union[_enrolment_pb2.Dismissal, _Mapping]]] = ...) -> None: ...

class Renewal(_message.Message):
    __slots__ = ("chain_pem",)
    CHAIN_PEM_FIELD_NUMBER: _ClassVar[int]
    chain_pem: str
    def __init__(self, chain_pem: _Optional[str] = ...) -> None: ...

class Rest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("cpu_percent", "memory_bytes", "free_memory_bytes", "sent_bytes", "received_bytes", "celsius", "battery_percent", "resting", "skipped_records", "serving_json", "policy_unreadable")
    CPU_PERCENT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    SENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CELSIUS_FIELD_NUMBER: _ClassVar[int]
    BATTERY_PERCENT_FIELD_NUMBER: _ClassVar[int]
    RESTING_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_RECORDS_FIELD_NUMBER: _ClassVar[int]
    SERVING_JSON_FIELD_NUMBER: _ClassVar[int]
    POLICY_UNREADABLE_FIELD_NUMBER: _ClassVar[int]
    cpu_percent: float
    memory_bytes: int
    free_memory_bytes: int
    sent_bytes: int
    received_bytes: int
    celsius: float
    battery_percent: float
    resting: str
    skipped_records: int
    serving_json: bytes
    policy_unreadable: bool
    def __init__(self, cpu_percent: _Optional[float] = ..., memory_bytes: _Optional[int] = ..., free_memory_bytes: _Optional[int] = ..., sent_bytes: _Optional[int] = ..., received_bytes: _Optional[int] = ..., celsius: _Optional[float] = ..., battery_percent: _Optional[float] = ..., resting: _Optional[str] = ..., skipped_records: _Optional[int] = ..., serving_json: _Optional[bytes] = ..., policy_unreadable: bool = ...) -> None: ...

class Diagnose(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BackboneChunk(_message.Message):
    __slots__ = ("name", "size", "offset", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    size: int
    offset: int
    data: bytes
    def __init__(self, name: _Optional[str] = ..., size: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class BackboneProgress(_message.Message):
    __slots__ = ("offset",)
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    offset: int
    def __init__(self, offset: _Optional[int] = ...) -> None: ...

class Describe(_message.Message):
    __slots__ = ("job_json", "schema_json")
    JOB_JSON_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_JSON_FIELD_NUMBER: _ClassVar[int]
    job_json: bytes
    schema_json: bytes
    def __init__(self, job_json: _Optional[bytes] = ..., schema_json: _Optional[bytes] = ...) -> None: ...

class MetaModel(_message.Message):
    __slots__ = ("plan_id", "digest", "base", "values", "plan_json", "extra_delta_count")
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PLAN_JSON_FIELD_NUMBER: _ClassVar[int]
    EXTRA_DELTA_COUNT_FIELD_NUMBER: _ClassVar[int]
    plan_id: str
    digest: str
    base: str
    values: Vector
    plan_json: bytes
    extra_delta_count: int
    def __init__(self, plan_id: _Optional[str] = ..., digest: _Optional[str] = ..., base: _Optional[str] = ..., values: _Optional[_Union[Vector, _Mapping]] = ..., plan_json: _Optional[bytes] = ..., extra_delta_count: _Optional[int] = ...) -> None: ...

class Train(_message.Message):
    __slots__ = ("round", "model", "effort", "envelopes_json")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    EFFORT_FIELD_NUMBER: _ClassVar[int]
    ENVELOPES_JSON_FIELD_NUMBER: _ClassVar[int]
    round: int
    model: MetaModel
    effort: float
    envelopes_json: bytes
    def __init__(self, round: _Optional[int] = ..., model: _Optional[_Union[MetaModel, _Mapping]] = ..., effort: _Optional[float] = ..., envelopes_json: _Optional[bytes] = ...) -> None: ...

class Evaluate(_message.Message):
    __slots__ = ("round", "model", "final")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    round: int
    model: MetaModel
    final: bool
    def __init__(self, round: _Optional[int] = ..., model: _Optional[_Union[MetaModel, _Mapping]] = ..., final: bool = ...) -> None: ...

class Deployment(_message.Message):
    __slots__ = ("instruction_json", "model")
    INSTRUCTION_JSON_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    instruction_json: bytes
    model: MetaModel
    def __init__(self, instruction_json: _Optional[bytes] = ..., model: _Optional[_Union[MetaModel, _Mapping]] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("round", "base", "examples", "delta", "epsilon", "train_loss", "read_seconds", "classes")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    EXAMPLES_FIELD_NUMBER: _ClassVar[int]
    DELTA_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    TRAIN_LOSS_FIELD_NUMBER: _ClassVar[int]
    READ_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    round: int
    base: str
    examples: int
    delta: Vector
    epsilon: float
    train_loss: float
    read_seconds: float
    classes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, round: _Optional[int] = ..., base: _Optional[str] = ..., examples: _Optional[int] = ..., delta: _Optional[_Union[Vector, _Mapping]] = ..., epsilon: _Optional[float] = ..., train_loss: _Optional[float] = ..., read_seconds: _Optional[float] = ..., classes: _Optional[_Iterable[int]] = ...) -> None: ...

class Summand(_message.Message):
    __slots__ = ("words", "epsilon")
    WORDS_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    words: Vector
    epsilon: float
    def __init__(self, words: _Optional[_Union[Vector, _Mapping]] = ..., epsilon: _Optional[float] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("meta_json", "personal_json")
    META_JSON_FIELD_NUMBER: _ClassVar[int]
    PERSONAL_JSON_FIELD_NUMBER: _ClassVar[int]
    meta_json: bytes
    personal_json: bytes
    def __init__(self, meta_json: _Optional[bytes] = ..., personal_json: _Optional[bytes] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("detail", "code")
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    detail: str
    code: str
    def __init__(self, detail: _Optional[str] = ..., code: _Optional[str] = ...) -> None: ...
