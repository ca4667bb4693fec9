"""The cryptographic primitives of secure aggregation (Bonawitz et al., 2017, figure 4).

A device adds a self mask, whose seed only it knows, and a pairwise mask for each neighbour, which
that neighbour subtracts. The arithmetic is modular, so pairwise masks cancel exactly.
"""

import hashlib
import os

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mec_core.errors import ProtocolError
from mec_core.tensors.weights import Array

_AES_BLOCK_BYTES = 16
_ZERO_CHUNK = memoryview(bytes(1 << 17))  # keystreams are generated in chunks that fit the cache
_NONCE_BYTES = 12


class KeyPair:
    """An X25519 key pair."""

    def __init__(self, private_key: bytes) -> None:
        self._private_key = X25519PrivateKey.from_private_bytes(private_key)
        self.public_key = self._private_key.public_key().public_bytes_raw()

    def derive_shared_secret(self, remote_public_key: bytes) -> bytes:
        """Return the Diffie-Hellman secret shared with the owner of `remote_public_key`."""
        try:
            return self._private_key.exchange(X25519PublicKey.from_public_bytes(remote_public_key))
        except ValueError:
            raise ProtocolError(
                "a neighbour sent an invalid X25519 public key; revoke that device"
            ) from None


def compute_commitment(seed: bytes) -> bytes:
    """Return the hash with which the server verifies a reconstructed self-mask `seed`."""
    return hashlib.sha256(b"mecfl seed" + seed).digest()


def add_self_mask(words: Array, seed: bytes, subtract: bool = False) -> None:
    """Add the mask derived from `seed` to `words` in place, or `subtract` it."""
    _add_keystream(words, _derive_key(seed, b"own mask"), subtract)


def add_pairwise_mask(words: Array, key_pair: KeyPair, remote_public_key: bytes) -> None:
    """Add a mask to `words` in place. The same call by the other device adds its negative."""
    key = _derive_key(key_pair.derive_shared_secret(remote_public_key), b"pair mask")
    _add_keystream(words, key, subtract=key_pair.public_key < remote_public_key)


class ShareCipher:
    """AES-GCM with random nonces, under a key that two devices derive from their key pairs."""

    def __init__(self, key_pair: KeyPair, remote_public_key: bytes) -> None:
        shared_secret = key_pair.derive_shared_secret(remote_public_key)
        self._cipher = AESGCM(_derive_key(shared_secret, b"shares"))

    def encrypt_shares(self, shares: bytes, associated_data: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, shares, associated_data)

    def decrypt_shares(self, message: bytes, associated_data: bytes) -> bytes:
        """Invert `encrypt_shares`. Raises `ProtocolError` if authentication fails."""
        nonce, ciphertext = message[:_NONCE_BYTES], message[_NONCE_BYTES:]
        try:
            return self._cipher.decrypt(nonce, ciphertext, associated_data)
        except (InvalidTag, ValueError):
            raise ProtocolError(
                "the encrypted shares are corrupt, or belong to another sum"
            ) from None


def _derive_key(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=b"mecfl v1 " + purpose).derive(secret)


def _add_keystream(words: Array, key: bytes, subtract: bool) -> None:
    encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(_AES_BLOCK_BYTES))).encryptor()
    # `update_into` requires a buffer that is one block longer than its input.
    buffer = bytearray(min(len(_ZERO_CHUNK), words.nbytes) + _AES_BLOCK_BYTES)
    mask = np.frombuffer(buffer, words.dtype)
    chunk_length = len(_ZERO_CHUNK) // words.itemsize
    for start in range(0, len(words), chunk_length):
        chunk = words[start : start + chunk_length]
        encryptor.update_into(_ZERO_CHUNK[: chunk.nbytes], buffer)
        (np.subtract if subtract else np.add)(chunk, mask[: len(chunk)], out=chunk)
