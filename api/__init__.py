"""gradwire: a parameter server for PyTorch. Only the names in `__all__` are public; __init__.pyi lists them."""

import lazy_loader as _lazy_loader

# Each is loaded on first use, so that `gradwire --help` need not wait for torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
