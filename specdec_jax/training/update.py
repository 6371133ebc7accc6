"""One update of a network's weights, from one batch or several."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from specdec_jax.models.batch import Batch
from specdec_jax.models.builder import is_matrix, weight_name
from specdec_jax.options.training import TrainConfig
from specdec_jax.sharding import Layout, put_on_mesh
from specdec_jax.training.checkpoints import RunState
from specdec_jax.training.optimizer import learning_rate, new_optimizer

# A loss takes the network, any weights that are not trained, a batch, a random key and the fraction
# of the budget that is spent. It returns the sum over the batch's targets, and their total weight.
Loss = Callable[[Any, Any, Batch, Array, float], tuple[Array, Array]]
# These are a loss's two results, and the gradients of its sum.
_Totals = tuple[tuple[Array, Array], nnx.State]


class Updater:
    """Computes gradients, compiled for each length bucket, and applies the optimiser to them."""

    def __init__(
        self, config: TrainConfig, layout: Layout, network: nnx.Module, loss: Loss, fixed: Any
    ):
        """`fixed` holds weights that the loss reads and does not train: a drafter's verifier."""
        self._config, self._layout, self._loss, self.fixed = config, layout, loss, fixed
        self._graph, *self._first = nnx.split(network, nnx.Param, ...)
        self.optimizer = new_optimizer(config)
        replicated = layout.sharding()
        weights = layout.shardings(self._first[0])
        self._moments = layout.shardings(jax.eval_shape(self.optimizer.init, self._first[0]))
        self.gradients = jax.jit(self._gradients, out_shardings=(replicated, weights))
        self._add = jax.jit(optax.tree.add, donate_argnums=0)
        self.apply = jax.jit(
            self._applied, donate_argnums=(0, 1), out_shardings=(weights, self._moments, replicated)
        )

    def first_state(self) -> RunState:
        trained, frozen = put_on_mesh(self._first, self._layout.shardings(self._first))
        moments = jax.jit(self.optimizer.init, out_shardings=self._moments)(trained)
        key = jax.random.key_data(jax.random.key(self._config.seed % 2**31))
        return RunState(trained, frozen, moments, np.asarray(key))

    def network(self, trained: nnx.State, frozen: nnx.State) -> Any:
        return nnx.merge(self._graph, trained, frozen)

    def step(self, state: RunState, batches: Sequence[Batch], spent: float) -> Array:
        """Makes one update of `state`.

        Returns the mean loss, or NaN if a gradient is not finite.
        """
        totals = None
        for index, batch in enumerate(batches):
            inputs = self.fixed, batch, state.key, (state.steps, index), float(spent)
            part = self.gradients(state.trained, state.frozen, *inputs)
            totals = part if totals is None else self._add(totals, part)
        rate = learning_rate(self._config, spent)
        state.trained, state.moments, loss = self.apply(state.trained, state.moments, totals, rate)
        state.steps, state.position = state.steps + 1, state.position + len(batches)
        return loss

    def _gradients(
        self,
        trained: nnx.State,
        frozen: nnx.State,
        fixed: Any,
        batch: Batch,
        key_data: Array,
        counts: tuple[int, int],
        spent: float,
    ) -> _Totals:
        key = jax.random.wrap_key_data(key_data)
        key = jax.random.fold_in(jax.random.fold_in(key, counts[0]), counts[1])

        # The kernels multiply in a matrix's type. The weights that are updated stay float32.
        def cast(path: jax.tree_util.KeyPath, array: Array) -> Array:
            matrix = is_matrix(weight_name(path), array.shape)
            return array.astype(self._config.dtype) if matrix else array

        def loss(trained: nnx.State) -> tuple[Array, Array]:
            used = jax.tree.map_with_path(cast, trained)
            # This gathers weights that are split over `data`, or XLA might gather the batch
            # instead.
            used = jax.lax.with_sharding_constraint(used, Layout(self._layout.mesh).shardings(used))
            return self._loss(self.network(used, frozen), fixed, batch, key, spent)

        return jax.value_and_grad(loss, has_aux=True)(trained)

    def _applied(
        self, trained: nnx.State, moments: optax.OptState, totals: _Totals, rate: float
    ) -> tuple[nnx.State, optax.OptState, Array]:
        (loss, weight), gradients = totals
        scale = 1 / weight.clip(1e-6)
        gradients = optax.tree.scale(scale, gradients)
        loss = jnp.where(jnp.isfinite(optax.tree.norm(gradients)), loss * scale, jnp.nan)
        changes, moments = self.optimizer.update(gradients, moments, trained)
        return optax.apply_updates(trained, optax.tree.scale(rate, changes)), moments, loss
