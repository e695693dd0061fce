"""Predict hourly readings at a site that has never had a monitor."""

import lazy_loader

__version__ = "0.3.0"

# The names are listed in __init__.pyi. Importing them all here would cost every command seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
