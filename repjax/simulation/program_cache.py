"""Everything that a process keeps in memory from one call to the next."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from .._config.builtin_detection import PatchDetector
from .machine import get_memory_map_usage

MAX_MEMORY_MAP_USAGE = 0.5
"""A program takes hundreds of memory maps, and XLA crashes at the limit that Linux sets on them."""


class ProgramCache:
    """Executables are evicted, least recently used first. The other entries are small."""

    def __init__(self, max_executables: int = 100) -> None:
        self.max_executables = max_executables
        self.patch_detector = PatchDetector()
        self.builtin_traces: dict[Hashable, Any] = {}
        """The `Trace` of each layout of inputs that has no code of the user's."""
        self.runtime_models: dict[Hashable, Any] = {}
        """The `RuntimeModel` of each job that has been timed."""
        self._executables: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()

    def get_executable(self, cache_key: Hashable) -> Any:
        """Return None on a miss."""
        with self._lock:
            if cache_key in self._executables:
                self._executables.move_to_end(cache_key)
            return self._executables.get(cache_key)

    def add_executable(self, cache_key: Hashable, executable: Any) -> None:
        with self._lock:
            self._executables[cache_key] = executable
            self._evict_down_to(self.max_executables)
            while len(self._executables) > 1 and get_memory_map_usage() > MAX_MEMORY_MAP_USAGE:
                self._evict_down_to(len(self._executables) * 3 // 4)
                gc.collect()  # A program in a reference cycle keeps its maps until then.

    def clear(self) -> None:
        with self._lock:
            self._executables.clear()
            self.builtin_traces.clear()
            self.runtime_models.clear()

    def _evict_down_to(self, count: int) -> None:
        while len(self._executables) > count:
            self._executables.popitem(last=False)


PROGRAM_CACHE = ProgramCache()
