"""The arithmetic study: path patching and knockout."""
