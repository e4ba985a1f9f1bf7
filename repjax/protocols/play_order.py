"""The order in which tasks take their rounds."""

from enum import StrEnum


class PlayOrder(StrEnum):
    """Specs and stored results use these values as keys, as in `parallel = true`."""

    SEQUENCE = "sequence"
    """Each task begins when the previous one has ended."""
    PARALLEL = "parallel"
    """Every task acts in every round."""
    ARRIVALS = "arrivals"
    """One uniformly random task acts in each round."""

    @property
    def description(self) -> str:
        """The phrase that follows "plays tasks" in an error message."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    PlayOrder.SEQUENCE: "in sequence",
    PlayOrder.PARALLEL: "all at once",
    PlayOrder.ARRIVALS: "as they arrive",
}
