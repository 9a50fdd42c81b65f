"""The one error that this package raises."""


class HorovodBuildError(Exception):
    """Horovod could not be installed. The message gives the cause and the remedy."""
