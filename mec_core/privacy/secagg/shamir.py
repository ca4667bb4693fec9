"""Shamir's secret sharing (1979): `threshold` shares determine a secret; fewer reveal nothing."""

import math
import secrets
from collections.abc import Mapping
from functools import lru_cache

PRIME = 2**255 - 19
SHARE_BYTES = 32


def generate_secret() -> bytes:
    """Return a uniformly random element of the field."""
    return _encode_element(secrets.randbelow(PRIME))


def split_secret(secret: bytes, share_count: int, threshold: int) -> list[bytes]:
    """Return the shares: share `i` is f(i + 1) for a random polynomial f with f(0) = `secret`."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(_decode_element(secret))
    shares = []
    for x in range(1, share_count + 1):
        value = 0
        for coefficient in coefficients:  # Horner's method
            value = value * x + coefficient
        shares.append(_encode_element(value % PRIME))
    return shares


def reconstruct_secret(share_by_index: Mapping[int, bytes]) -> bytes:
    """Interpolate f(0). Too few shares give an unrelated value, so verify the result."""
    coefficients = _compute_lagrange_coefficients(tuple(index + 1 for index in share_by_index))
    terms = zip(coefficients, share_by_index.values(), strict=True)
    total = sum(coefficient * _decode_element(share) for coefficient, share in terms)
    return _encode_element(total % PRIME)


@lru_cache(256)
def _compute_lagrange_coefficients(points: tuple[int, ...]) -> list[int]:
    return [
        math.prod(other for other in points if other != x)
        * pow(math.prod(other - x for other in points if other != x), -1, PRIME)
        % PRIME
        for x in points
    ]


def _encode_element(element: int) -> bytes:
    return element.to_bytes(SHARE_BYTES, "little")


def _decode_element(encoded: bytes) -> int:
    return int.from_bytes(encoded, "little")
