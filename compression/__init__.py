"""Tensors to bytes and back."""

import pkgutil

# Started in the checkout, Python 3.14 finds this folder in place of its own `compression`.
__path__ = pkgutil.extend_path(__path__, __name__)
