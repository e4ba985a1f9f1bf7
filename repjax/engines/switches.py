"""A policy's restarts, scored against the true switches.

The first restart after a switch, and before the next, detects it. Any other is a false alarm.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int


class SwitchTally(NamedTuple):
    switch_count: Int[Array, ""]
    last_switch_task: Int[Array, ""]
    """The number of tasks before the latest switch."""
    is_undetected: Bool[Array, ""]
    """Whether no restart has followed that switch yet."""
    restart_count: Int[Array, ""]
    detection_count: Int[Array, ""]
    total_delay: Int[Array, ""]

    @classmethod
    def zeros(cls) -> "SwitchTally":
        zero = jnp.int32(0)
        return cls(zero, zero, jnp.array(False), zero, zero, zero)

    def record_switch(
        self, context_index: Int[Array, ""], task_count: Int[Array, ""]
    ) -> "SwitchTally":
        return self._replace(
            switch_count=context_index,
            last_switch_task=task_count,
            is_undetected=context_index > 0,
        )

    def record_restarts(
        self, restart_count: ArrayLike, task_count: Int[Array, ""]
    ) -> "SwitchTally":
        """Score the policy's cumulative `restart_count` after `task_count` tasks."""
        restart_count = jnp.asarray(restart_count, "int32")
        is_detection = self.is_undetected & (restart_count > self.restart_count)
        delay = jnp.where(is_detection, task_count - self.last_switch_task, 0)
        return self._replace(
            is_undetected=self.is_undetected & ~is_detection,
            restart_count=restart_count,
            detection_count=self.detection_count + is_detection.astype("int32"),
            total_delay=self.total_delay + delay,
        )

    def compute_diagnostics(self) -> dict[str, Float[Array, ""]]:
        divisor = jnp.maximum(self.detection_count, 1).astype(float)
        mean_delay = self.total_delay.astype(float) / divisor
        return {
            "detection_delay": jnp.where(self.detection_count > 0, mean_delay, jnp.nan),
            "false_alarms": self.restart_count - self.detection_count,
            "missed_switches": self.switch_count - self.detection_count,
        }
