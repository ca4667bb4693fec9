"""Runs a backbone with onnxruntime."""

from pathlib import Path

import numpy as np

from edge_agent.onnx_session import create_inference_session
from mec_core.backbones.file import INPUT_NAME
from mec_core.errors import DataError, MecflError
from mec_core.tensors.weights import Array, Floats


class FeatureExtractor:
    """Computes the features of images with a validated `graph`. 0 threads means all cores."""

    def __init__(self, graph: bytes, thread_count: int = 0) -> None:
        try:
            self._session = create_inference_session(graph, thread_count)
        except Exception as error:  # onnxruntime's exceptions have no narrower base class
            raise MecflError(f"onnxruntime cannot load the backbone: {error!s:.300}") from None
        self.image_shape: tuple[int, ...] = tuple(self._session.get_inputs()[0].shape[1:])
        self.feature_count: int = self._session.get_outputs()[0].shape[1]

    def run_batch(self, pixels: Array) -> Floats:
        """Return the graph's output for a batch of images of `image_shape`."""
        try:
            (features,) = self._session.run(None, {INPUT_NAME: pixels.astype(np.float32)})
        except Exception as error:
            raise MecflError(f"the backbone failed to run: {error!s:.300}") from None
        return np.asarray(features, np.float32)

    def encode_pixels(self, images: Array) -> Floats:
        """Return the features of `images`, of shape (examples, channels, height, width).

        Each image runs alone. Its features therefore cannot depend on another image, as caching
        and DP-SGD require, and memory does not grow with the batch.
        """
        if images.ndim != 4 or images.shape[1] not in (1, 3):
            raise DataError(
                f"a backbone takes images, but the examples have shape {images.shape[1:]}; "
                "remove `backbone`, or give it images"
            )
        features = np.empty((len(images), self.feature_count), np.float32)
        for index, image in enumerate(images):
            output = self.run_batch(self._resize_image(image)[None])
            if output.size != self.feature_count:
                raise MecflError(f"the backbone's output has shape {output.shape}; export it again")
            features[index] = np.nan_to_num(output.ravel(), posinf=0, neginf=0)
        return features

    def encode_file(self, path: Path) -> Floats:
        """Decode the image file at `path`, and return its feature vector."""
        from edge_agent.data.readers.image_decoding import decode_images

        features: Floats = self.encode_pixels(decode_images([path], self.image_shape))[0]
        return features

    def _resize_image(self, image: Array) -> Array:
        if image.shape == self.image_shape:
            return image
        from PIL import Image

        channel_count, height, width = self.image_shape
        if len(image) > channel_count:
            image = np.tensordot([0.299, 0.587, 0.114], image, 1)[None]  # as Pillow's "L" mode
        channels = [
            Image.fromarray(channel).resize((width, height), Image.Resampling.BILINEAR)
            for channel in image.astype(np.float32)
        ]
        return np.broadcast_to(np.stack([np.asarray(item) for item in channels]), self.image_shape)
