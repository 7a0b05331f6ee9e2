"""The interface through which batches and streams run a model. Does not import torch."""

from typing import Any

from cpc_audio.audio.resampling import Samples
from cpc_audio.inference.framing import FrameGeometry


class InferenceBackend(FrameGeometry):
    """Computes one layer of a model's features, chunk by chunk.

    Attributes:
        dims: Feature dimension.
        max_batch_frames: Maximum frames per `step`, summed over the batch.
        is_accelerated: Whether `step` runs on a GPU, which leaves the cores free for decoding.
    """

    dims: int
    max_batch_frames: int = 2048  # the activations of a larger batch exceed the CPU's caches
    is_accelerated: bool = False

    def prepare(self, samples: Samples) -> Any:
        """Run the computation that does not depend on the recurrent state.

        Args:
            samples: Chunks from a `Framer`, shape (batch, samples).

        Returns:
            The `prepared` argument of `step`.
        """
        return samples

    def step(self, prepared: Any, state: Any) -> tuple[Samples, Any]:
        """Compute the features of one batch of chunks.

        Args:
            prepared: Result of `prepare`.
            state: State returned for the previous chunks, or None at the start of the recordings.

        Returns:
            Features of shape (batch, frames, dims), and the next state: None, or an array or
            tensor with the batch on axis 1.
        """
        raise NotImplementedError

    def get_thread_count(self) -> int:
        """Return how many `step` calls should run concurrently: 1 if one call uses all cores."""
        return 1
