"""The optimiser (Muon with AdamW, or AdamW alone) and the learning rate schedule."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cpc_audio.config.run import OptimiserConfig
from cpc_audio.kernels import linear

_STATE_KEYS = {"muon": ("momentum",), "adam": ("step", "exp_avg", "exp_avg_sq")}
_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_MUON_UPDATE_RMS = 0.2  # matches Adam's, so both can use one learning rate


def compute_learning_rate(config: OptimiserConfig, progress: float) -> float:
    """Return the warmup-stable-decay learning rate at `progress`, from 0 to 1."""
    warmup = progress / config.warmup_share if config.warmup_share else 1.0
    decay = (1 - progress) / config.decay_share if config.decay_share else 1.0
    return config.learning_rate * max(0.0, min(1.0, warmup, decay))


def orthogonalise(matrix: Tensor, iteration_count: int) -> Tensor:
    """Move the singular values of a 2-D `matrix` toward 1 by Newton-Schulz iteration."""
    linear_term, cubic_term, quintic_term = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(iteration_count):
        gram = linear(matrix.T, matrix.T) if is_tall else linear(matrix, matrix)
        polynomial = torch.addmm(gram, gram, gram, beta=cubic_term, alpha=quintic_term)
        polynomial.diagonal().add_(linear_term)
        # The polynomial is symmetric, so a tall matrix needs no transposed copy.
        matrix = linear(matrix, polynomial.T) if is_tall else linear(polynomial, matrix.T)
    return matrix


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with each matrix's update orthogonalised (Jordan et al., 2024).

    `torch.optim.Muon` always iterates in bf16. A CPU without bf16 instructions emulates that at
    several times the cost of a training step, so this implementation iterates in `dtype`.
    Each of `groups` must have an `lr` that is a scalar tensor.
    """

    def __init__(
        self, groups: Iterable[Any], weight_decay: float, iteration_count: int, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})
        self._iteration_count, self._dtype = iteration_count, dtype

    def get_momentum(self, weight: Tensor) -> Tensor:
        """Return the momentum buffer of `weight`, which is created on first use."""
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        return state["momentum"]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every matrix that has a gradient."""
        for group in self.param_groups:
            decay_factor = 1 - group["lr"] * group["weight_decay"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                momentum = self.get_momentum(weight).lerp_(weight.grad, 1 - _MUON_MOMENTUM)
                nesterov = weight.grad.lerp(momentum, _MUON_MOMENTUM).flatten(1)
                update = orthogonalise(nesterov.to(self._dtype), self._iteration_count)
                scale = -_MUON_UPDATE_RMS * max(update.shape) ** 0.5
                weight.mul_(decay_factor)
                weight.addcmul_(update.reshape(weight.shape), group["lr"], value=scale)


def _group_by_factor(parameters: Mapping[str, Tensor], factors: Mapping[str, float]) -> list[Any]:
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        factor = next((factors[prefix] for prefix in factors if name.startswith(prefix)), 1.0)
        groups[factor].append(parameter)
    # The rate is a tensor on the device, so a step's kernels have no argument that changes.
    return [
        {"params": group, "factor": factor, "lr": torch.zeros((), device=group[0].device)}
        for factor, group in groups.items()
    ]


class Optimiser:
    """Clips gradients and updates a module. Only matrices get Muon and weight decay.

    Args:
        module: The module whose trainable parameters are updated.
        config: The algorithm and its hyperparameters.
        dtype: The precision of Muon's iterations.
        factors: Learning rate multipliers, keyed by a prefix of parameter names.
    """

    def __init__(
        self,
        module: nn.Module,
        config: OptimiserConfig,
        dtype: torch.dtype,
        factors: Mapping[str, float] | None = None,
    ) -> None:
        self._max_norm = config.gradient_clip
        named = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.parameters: list[Tensor] = list(named.values())
        matrices = _group_by_factor({n: p for n, p in named.items() if p.ndim > 1}, factors or {})
        vectors = _group_by_factor({n: p for n, p in named.items() if p.ndim <= 1}, factors or {})
        self._optimisers: dict[str, torch.optim.Optimizer] = {}
        adam_groups = [group | {"weight_decay": 0.0} for group in vectors]
        if config.optimiser == "muon" and matrices:
            muon = Muon(matrices, config.weight_decay, config.muon_iterations, dtype)
            self._optimisers["muon"] = muon
        else:
            adam_groups += [group | {"weight_decay": config.weight_decay} for group in matrices]
        if adam_groups:
            self._optimisers["adam"] = torch.optim.AdamW(adam_groups, fused=True)

    def step(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate the scalar `loss`, then call `apply_gradients`."""
        loss.backward()
        self.apply_gradients(learning_rate)

    def apply_gradients(self, learning_rate: float, gradient_norm: Tensor | None = None) -> None:
        """Update the parameters that have gradients, and clear the gradients.

        Args:
            learning_rate: The rate for this step, before the per-parameter factors.
            gradient_norm: The total norm to clip by. By default it is computed from the gradients.
        """
        if self._max_norm and gradient_norm is None:
            nn.utils.clip_grad_norm_(self.parameters, self._max_norm)
        elif self._max_norm and gradient_norm is not None and gradient_norm > self._max_norm:
            nn.utils.clip_grads_with_norm_(self.parameters, self._max_norm, gradient_norm)
        for optimiser in self._optimisers.values():
            for group in optimiser.param_groups:
                group["lr"].fill_(learning_rate * group["factor"])
            optimiser.step()
        for parameter in self.parameters:
            parameter.grad = None

    def get_muon_buffers(self) -> dict[Tensor, Tensor]:
        """Return the momentum buffer of each matrix that Muon updates, keyed by the matrix."""
        if not isinstance(muon := self._optimisers.get("muon"), Muon):
            return {}
        return {p: muon.get_momentum(p) for group in muon.param_groups for p in group["params"]}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state as flat tensors, named `<optimiser>.<parameter index>.<key>`."""
        return {
            f"{name}.{index}.{key}": tensor
            for name, optimiser in self._optimisers.items()
            for index, state in optimiser.state_dict()["state"].items()
            for key, tensor in state.items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Restore the output of `state_dict`. Raises ValueError if a name or shape differs."""
        states: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        for full_name, tensor in tensors.items():
            name, index_text, key = full_name.split(".")
            states[name][int(index_text)][key] = tensor
        for name, optimiser in self._optimisers.items():
            parameters = [p for group in optimiser.param_groups for p in group["params"]]
            for index, state in states[name].items():
                # PyTorch does not check shapes, and its fused kernel would write out of bounds.
                shape = parameters[index].shape
                expected = {key: () if key == "step" else shape for key in _STATE_KEYS[name]}
                if {key: tensor.shape for key, tensor in state.items()} != expected:
                    raise ValueError(f"the {name} state does not match parameter {index}")
            optimiser.load_state_dict(optimiser.state_dict() | {"state": dict(states.pop(name))})
        if states:
            raise ValueError(f"unknown optimiser: {', '.join(states)}")
