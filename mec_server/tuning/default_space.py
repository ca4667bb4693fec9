"""The default search space, and the model strings of the architectures that it searches."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from mec_core.errors import ConfigError
from mec_core.job.config import DEFAULT_LEARNING_RATES, Job
from mec_core.models.sequential import MARGIN_MODELS
from mec_server.tuning.parameter_domain import ParameterDomain, ParameterRange

# Keyed by scope: a family, an optimiser or `GLOBAL_SCOPE`.
DomainTables: TypeAlias = dict[str, dict[str, ParameterDomain]]

GLOBAL_SCOPE = ""
DEFAULT_FAMILIES = "mlp", "cnn", "forest", "logistic", *MARGIN_MODELS


def create_log_range(low: float, start: float, high: float) -> ParameterRange:
    return ParameterRange(low=low, start=start, high=high, log=True)


DEFAULT_DOMAINS: DomainTables = {
    GLOBAL_SCOPE: {
        "participation": (1.0, 0.6, 0.3),
        "selection": ("random", "in-turn", "by-data"),
        "weighting": ("examples", "equal"),
        "epochs": (1, 2, 4),
        "batch_size": (32, 16, 64, 128),
        "optimiser": ("sgd", "momentum", "adam"),
        "proximal": create_log_range(1e-4, 0.01, 1.0),
        "beta": ParameterRange(low=0.5, start=1.0, high=1.5),
        "server_momentum": (0.0, 0.5, 0.8),
        "compression": ("int4", "int8", "sparse", "float32"),
    },
    **{optimiser: {} for optimiser in DEFAULT_LEARNING_RATES},  # see `build_default_domains`
    "linear": {},
    "logistic": {},
    **{
        model: {"optimiser": ("sgd",), "learning_rate": create_log_range(0.001, 0.03, 1.0)}
        for model in MARGIN_MODELS
    },
    "mlp": {
        "depth": ParameterRange(low=1, start=1, high=3),
        "width": create_log_range(16, 128, 512),
        "activation": ("relu", "tanh"),
        "dropout": (0.0, 0.1, 0.3),
    },
    "cnn": {
        "blocks": ParameterRange(low=1, start=2, high=3),
        "filters": (16, 8, 32),
        "kernel": (3, 5),
        "normalisation": ("none",),  # or "batch"
        "pooling": ("flatten",),  # or "global", before the dense layers
        "dense_layers": (1,),
        "width": create_log_range(32, 128, 256),
        "dropout": (0.0, 0.1, 0.3),
    },
    "lstm": {"units": create_log_range(16, 32, 128)},
    "forest": {
        "trees": create_log_range(10, 50, 200),
        "leaves": create_log_range(16, 256, 2048),
        "leaf_size": create_log_range(5, 5, 20),
    },
}

# These take precedence under DP-SGD, which needs large batches and high learning rates.
# Participation is 1 because the study is charged for each round whichever devices take part.
PRIVATE_DOMAINS: DomainTables = {
    GLOBAL_SCOPE: {
        "participation": (1.0,),
        "weighting": ("examples",),
        "epochs": (1, 2),
        "batch_size": (256, 128, 512),
        "optimiser": ("sgd",),
        "compression": ("int4",),
    },
    "cnn": {"normalisation": ("none",)},
    **{
        scope: {"learning_rate": create_log_range(0.05, 0.5, 2.0)}
        for scope in ("sgd", *MARGIN_MODELS)
    },
}

# In sampling order: each key comes after those that its domain depends on.
SEARCHABLE_JOB_KEYS = (
    *DEFAULT_DOMAINS[GLOBAL_SCOPE],
    "learning_rate",
    "momentum",
    "weight_decay",
    "class_weight",
    "leaf_size",
    "feature_share",
)


def build_default_domains(fixed_keys: Mapping[str, Any]) -> DomainTables:
    """Return `DEFAULT_DOMAINS`, adapted so that each initial value is the default job's."""

    def parse_job(**keys: Any) -> Job:
        return Job.parse({**fixed_keys, "name": "any", "model": "linear", **keys}, "")

    job = parse_job()
    domains = {scope: dict(table) for scope, table in DEFAULT_DOMAINS.items()}
    for key, domain in DEFAULT_DOMAINS[GLOBAL_SCOPE].items():
        if not isinstance(domain, ParameterRange):
            domains[GLOBAL_SCOPE][key] = tuple(dict.fromkeys([getattr(job, key), *domain]))
    for optimiser in DEFAULT_LEARNING_RATES:
        rate = parse_job(optimiser=optimiser).learning_rate
        domains[optimiser]["learning_rate"] = create_log_range(rate / 10, rate, rate * 5)
    return domains


def _format_dropout(architecture: Mapping[str, Any]) -> list[str]:
    return [f"dropout:{architecture['dropout']:.3f}"] if architecture.get("dropout") else []


def _format_mlp(architecture: Mapping[str, Any]) -> str:
    width, activation = architecture["width"], architecture["activation"]
    depth = min(architecture["depth"], 1000)  # bounds the string; a job refuses far fewer layers
    dropout = _format_dropout(architecture)
    if activation == "relu" and not dropout:
        return "mlp:" + ",".join([str(width)] * depth)
    return " ".join([f"dense:{width}", activation, *dropout] * depth)


def _format_cnn(architecture: Mapping[str, Any]) -> str:
    block_count = min(architecture["blocks"], 100)  # bounds the string, as for an MLP
    # Pooling comes first, so that the other layers have a fraction of the values to process.
    normalisation = _get_layers(architecture, "normalisation", none=[], batch=["batch-norm"])
    layers = []
    for index in range(block_count):
        convolution = f"conv:{architecture['filters'] << index},{architecture['kernel']}"
        layers += [convolution, "max-pool", *normalisation, "relu"]
    layers += _get_layers(architecture, "pooling", **{"flatten": [], "global": ["global-pool"]})
    layers += [f"dense:{architecture['width']} relu"] * min(architecture["dense_layers"], 100)
    return " ".join([*layers, *_format_dropout(architecture)])


def _get_layers(
    architecture: Mapping[str, Any], key: str, **layers_by_value: list[str]
) -> list[str]:
    if (value := architecture[key]) not in layers_by_value:
        raise ConfigError(f"space.cnn: {key} = {value!r:.60}; use {' or '.join(layers_by_value)}")
    return layers_by_value[value]


def _format_lstm(architecture: Mapping[str, Any]) -> str:
    return f"lstm:{architecture['units']}"


def _format_forest(architecture: Mapping[str, Any]) -> str:
    return f"forest:{architecture['trees']},{architecture['leaves']}"


# Each converts architecture parameters to a job's `model`. Any other family is a `model` itself.
MODEL_FORMATTERS: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "mlp": _format_mlp,
    "cnn": _format_cnn,
    "lstm": _format_lstm,
    "forest": _format_forest,
}
