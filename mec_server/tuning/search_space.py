"""The conditional search space (AutoFL, section 4.2.5), and its conversion to job keys.

A parameter's domain is looked up in the table of the trial's family, then of its optimiser, then
in the global table: first in the study's `[space]`, then in the presets, then in the defaults. Its
qualified name is prefixed by the table that it was found in, such as `mlp.width`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mec_core.errors import ConfigError
from mec_core.job.config import Job
from mec_core.models.registry import get_family
from mec_core.toml_file import describe_unknown_key
from mec_server.tuning.default_space import (
    DEFAULT_DOMAINS,
    DEFAULT_FAMILIES,
    GLOBAL_SCOPE,
    MODEL_FORMATTERS,
    PRIVATE_DOMAINS,
    SEARCHABLE_JOB_KEYS,
    DomainTables,
    build_default_domains,
)
from mec_server.tuning.parameter_domain import (
    ParameterDomain,
    ParameterRange,
    get_initial_value,
    parse_domain,
)
from mec_server.tuning.presets import select_presets

# Returns a value, given a parameter's qualified name and its domain.
ParameterSampler: TypeAlias = Callable[[str, ParameterDomain], Any]


@dataclass(frozen=True)
class SearchPoint:
    params: dict[str, Any]  # the sampled values, by qualified name
    job_keys: dict[str, Any]


class SearchSpace:
    """A study's `[space]` over the defaults. Keys in `fixed_keys` are not searched."""

    def __init__(
        self,
        space_config: Mapping[str, Any],
        fixed_keys: Mapping[str, Any],
        data_traits: Collection[str] = (),
    ) -> None:
        self._fixed_keys = fixed_keys
        job = Job.parse({**fixed_keys, "name": "any", "model": "linear"}, "")
        self._presets = select_presets(job, data_traits)
        default_families = next((p.families for p in self._presets if p.families), DEFAULT_FAMILIES)
        study_domains = _parse_tables(space_config)
        families = study_domains[GLOBAL_SCOPE].pop("family", default_families)
        if isinstance(families, ParameterRange) or not all(isinstance(f, str) for f in families):
            raise ConfigError('space.family must list models; write family = ["mlp", "cnn"]')
        if "model" in fixed_keys:
            families = (fixed_keys["model"],)
        self.families = tuple(dict.fromkeys(map(_normalise_family, families)))
        self._tables_by_precedence = [
            study_domains,
            PRIVATE_DOMAINS if job.privacy_unit else {},
            *(preset.domains for preset in self._presets),
            build_default_domains(fixed_keys),
        ]
        for scope, table in study_domains.items():
            for key, domain in table.items():
                self._validate_domain(scope, key, domain)

    def get_initial_point(self, family: str, **overrides: Any) -> SearchPoint:
        """Return the family's initial values, or `overrides` where they are within the space."""

        def choose_value(name: str, domain: ParameterDomain) -> Any:
            key = name.rpartition(".")[2]
            if key in overrides and overrides[key] in domain:
                return overrides[key]
            return get_initial_value(domain)

        return self.sample_point(family, choose_value)

    def get_simplest_point(self, family: str) -> SearchPoint:
        """Return a point that is valid for the widest range of inputs and job keys."""
        return self.get_initial_point(family, blocks=1, normalisation="none")

    def iter_priors(self, families: Sequence[str]) -> Iterator[tuple[str, SearchPoint]]:
        """Yield the points of `families` to try before any is sampled, most promising first."""
        priors = [prior for preset in self._presets for prior in preset.priors]
        priors += [(family, {}) for family in families]
        # On non-IID data the updates mostly cancel, and server momentum accumulates the remainder.
        priors += [(family, {"server_momentum": 0.8}) for family in families[:2]]
        for family, overrides in priors:
            if family in families:
                yield family, self.get_initial_point(family, **overrides)

    def sample_point(self, family: str, sampler: ParameterSampler) -> SearchPoint:
        """Call `sampler` for each parameter that applies to `family`."""
        params: dict[str, Any] = {}
        values = {key: value for key, value in self._fixed_keys.items() if key != "model"}

        def sample_key(key: str) -> None:
            if match := self._find_domain(key, family, values.get("optimiser", GLOBAL_SCOPE)):
                name, domain = match
                values[key] = params[name] = sampler(name, domain)

        architecture_keys = _list_architecture_keys(family)
        for key in architecture_keys:
            sample_key(key)
        model = _format_model(family, {key: values.pop(key) for key in architecture_keys})
        ignored_keys = get_family(model).ignored_keys
        for key in SEARCHABLE_JOB_KEYS:
            has_no_effect = key in ignored_keys or (
                key == "selection" and values["participation"] == 1
            )
            if key not in values and not has_no_effect:
                sample_key(key)
        return SearchPoint(params, values | {"model": model})

    def _find_domain(self, key: str, *scopes: str) -> tuple[str, ParameterDomain] | None:
        """Return the qualified name and the domain that have the highest precedence."""
        for tables in self._tables_by_precedence:
            for scope in (*scopes, GLOBAL_SCOPE):
                if key in tables.get(scope, ()):
                    return f"{scope}.{key}".removeprefix("."), tables[scope][key]
        return None

    def _validate_domain(self, scope: str, key: str, domain: ParameterDomain) -> None:
        table_name = f"space.{scope}".removesuffix(".")
        known_keys = {*SEARCHABLE_JOB_KEYS, *DEFAULT_DOMAINS[scope]}
        if key in Job.model_fields and key not in known_keys:
            raise ConfigError(f"{table_name}: {key} cannot be searched; move it to the top level")
        if key not in known_keys:
            raise ConfigError(f"{table_name}: {describe_unknown_key(key, [*known_keys, 'family'])}")
        if key in self._fixed_keys:
            raise ConfigError(f"{table_name}: {key} is both fixed and searched; remove one")
        for value in (domain.low, domain.high) if isinstance(domain, ParameterRange) else domain:
            job_keys = {key: value}
            if key in _list_architecture_keys(scope):
                defaults = {k: get_initial_value(d) for k, d in DEFAULT_DOMAINS[scope].items()}
                if type(value) is not type(defaults[key]) and value != 0:
                    raise ConfigError(
                        f"{table_name}: {key} = {value!r:.60} has the wrong type; "
                        f"write a value such as {defaults[key]!r}"
                    )
                job_keys = {"model": _format_model(scope, defaults | job_keys)}
            Job.parse({"name": "any", **job_keys}, f"{table_name}.{key}")


def _list_architecture_keys(family: str) -> list[str]:
    """Return the parameters that become part of the `model` string, and are not job keys."""
    return [key for key in DEFAULT_DOMAINS.get(family, ()) if key not in Job.model_fields]


def _format_model(family: str, architecture: Mapping[str, Any]) -> str:
    return MODEL_FORMATTERS[family](architecture) if family in MODEL_FORMATTERS else family


def _normalise_family(family: Any) -> str:
    """Accept a family whose architecture is searched, or any `model` that is valid in a job."""
    if family in MODEL_FORMATTERS:
        return str(family)
    return Job.parse({"name": "any", "model": family}, "").model


def _parse_tables(space_config: Mapping[str, Any]) -> DomainTables:
    tables: DomainTables = {GLOBAL_SCOPE: {}}
    for key, value in space_config.items():
        if key and key in DEFAULT_DOMAINS and isinstance(value, dict) and "low" not in value:
            tables[key] = {name: parse_domain(f"space.{key}.{name}", value[name]) for name in value}
        elif isinstance(value, dict) and key not in SEARCHABLE_JOB_KEYS:
            known_keys = [*DEFAULT_DOMAINS, *SEARCHABLE_JOB_KEYS]
            raise ConfigError(f"space: {describe_unknown_key(key, known_keys)}")
        else:
            tables[GLOBAL_SCOPE][key] = parse_domain(f"space.{key}", value)
    return tables
