"""The release number. It is in the source, so that the package runs without being installed."""

__version__ = "0.8.0"
