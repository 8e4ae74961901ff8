"""The errors and warnings that uavkernels defines."""

DETECT_ADVICE = 'The detectors need the "detect" extra: pip install ".[detect]"'


class InputError(ValueError):
    """A file or setting that the user can mend. The message names it and the cause."""


class BackendError(RuntimeError):
    """The back end that was asked for cannot run this call."""


class DivergenceError(RuntimeError):
    """Training keeps producing NaN or infinite values."""


class DriftError(RuntimeError):
    """An exported model does not give what PyTorch gives."""


class FallbackWarning(RuntimeWarning):
    """A fast back end is broken, so a slower one runs."""


class DataWarning(UserWarning):
    """The data can be used, but not all of it, or not well."""
