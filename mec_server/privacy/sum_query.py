"""Runs a query on the devices, and returns the sums of their masked or noisy responses."""

from collections.abc import Mapping, Sequence

import numpy as np

from mec_core.messages import QueryResponse, Reply
from mec_core.privacy.queries import SumQuery
from mec_core.privacy.secagg.messages import EncryptedShares
from mec_core.reasons import Reason
from mec_core.tensors.compression import EncodedVector
from mec_server.privacy.secagg.server import SecAggServer
from mec_server.privacy.secagg.session import CohortSum
from mec_server.rounds.fleet import Fleet, collect_replies
from mec_server.rounds.update_validation import get_absence_reason

_WORD_DTYPE = "<u8"


def run_sum_query(
    query: SumQuery, cohorts: Sequence[Sequence[str]], fleet: Fleet, secagg_server: SecAggServer
) -> tuple[list[CohortSum], Mapping[str, Reason]]:
    """Return a sum for each cohort that produced one, and the reason for each absent device."""
    timeout = query.job.deadline

    def collect_inputs(
        shares_by_device: Mapping[str, EncryptedShares | None],
    ) -> dict[str, EncodedVector | Reason]:
        requests = {
            name: query.model_copy(update={"encrypted_shares": shares})
            for name, shares in shares_by_device.items()
        }
        replies = collect_replies(fleet, requests, timeout)
        return {name: _extract_words(query, replies.get(name)) for name in requests}

    if query.job.is_masked:
        sums = secagg_server.compute_sums(cohorts, collect_inputs, _WORD_DTYPE, timeout)
        return sums, secagg_server.absent

    inputs = collect_inputs({name: None for cohort in cohorts for name in cohort})
    words = {
        name: vector.data.view(_WORD_DTYPE)
        for name, vector in inputs.items()
        if isinstance(vector, EncodedVector)
    }
    sums = [
        CohortSum(contributors, np.sum([words[name] for name in contributors], 0), member_count=1)
        for cohort in cohorts
        if (contributors := frozenset(words.keys() & cohort))
    ]
    return sums, {name: reason for name, reason in inputs.items() if isinstance(reason, Reason)}


def _extract_words(query: SumQuery, reply: Reply | None) -> EncodedVector | Reason:
    # `size` counts 32-bit words, and each value of a response takes two.
    if isinstance(reply, QueryResponse) and reply.words.size == 2 * query.response_length:
        return reply.words
    return get_absence_reason(reply)
