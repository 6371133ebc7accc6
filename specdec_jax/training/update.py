"""One update of a network's weights, from one batch or several."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from specdec_jax.drafters.storage import Network
from specdec_jax.models.builder import is_matrix, weight_name
from specdec_jax.models.transformer import EncoderDecoder
from specdec_jax.training.batch import Batch
from specdec_jax.training.checkpoints import RunState
from specdec_jax.training.config import TrainConfig
from specdec_jax.training.optimizer import learning_rate, new_optimizer

# (network, verifier, batch, random key, share of the budget) -> a weighted sum, and the weight
Loss = Callable[[Network, EncoderDecoder, Batch, Array, float], tuple[Array, Array]]
# That sum and weight, and the sum's gradients.
_Totals = tuple[tuple[Array, Array], nnx.State]


class Updater:
    """Gradients compile for each length bucket, and the optimiser once."""

    def __init__(self, config: TrainConfig, network: Network, verifier: EncoderDecoder, loss: Loss):
        self._config, self._network, self._verifier, self._loss = config, network, verifier, loss
        self._graph, self._optimizer = nnx.graphdef(network), new_optimizer(config)
        self._gradients = jax.jit(jax.value_and_grad(self._summed_loss, has_aux=True))
        self._add = jax.jit(optax.tree.add, donate_argnums=0)
        self._apply = jax.jit(self._applied, donate_argnums=(0, 1))

    def first_state(self) -> RunState:
        _, trained, frozen = nnx.split(self._network, nnx.Param, ...)  # type: ignore[misc]
        return RunState(trained, frozen, jax.jit(self._optimizer.init)(trained))

    def network(self, trained: nnx.State, frozen: nnx.State) -> Network:
        return nnx.merge(self._graph, trained, frozen)

    def step(self, state: RunState, batches: Iterable[Batch], share: float) -> Array:
        """Advances `state`. Gives the mean loss, or NaN if any gradient is not finite."""
        key = jax.random.fold_in(jax.random.key(self._config.seed % 2**31), state.steps)
        totals = None
        for index, batch in enumerate(batches):
            inputs = self._verifier, batch, jax.random.fold_in(key, index), share
            part = self._gradients(state.trained, state.frozen, *inputs)
            totals = part if totals is None else self._add(totals, part)
        rate = learning_rate(self._config, share)
        state.trained, state.moments, loss = self._apply(state.trained, state.moments, totals, rate)
        state.steps += 1
        return loss

    def _summed_loss(
        self,
        trained: nnx.State,
        frozen: nnx.State,
        verifier: EncoderDecoder,
        batch: Batch,
        key: Array,
        share: float,
    ) -> tuple[Array, Array]:
        # The kernels multiply in a matrix's type. The weights that are updated stay float32.
        def cast(path: jax.tree_util.KeyPath, array: Array) -> Array:
            matrix = is_matrix(weight_name(path), array.shape)
            return array.astype(self._config.dtype) if matrix else array

        network = self.network(jax.tree.map_with_path(cast, trained), frozen)
        return self._loss(network, verifier, batch, key, share)

    def _applied(
        self, trained: nnx.State, moments: optax.OptState, totals: _Totals, rate: float
    ) -> tuple[nnx.State, optax.OptState, Array]:
        (loss, weight), gradients = totals
        scale = 1 / weight.clip(1e-6)
        gradients = optax.tree.scale(scale, gradients)
        loss = jnp.where(jnp.isfinite(optax.tree.norm(gradients)), loss * scale, jnp.nan)
        changes, moments = self._optimizer.update(gradients, moments, trained)
        return optax.apply_updates(trained, optax.tree.scale(rate, changes)), moments, loss
