"""The commands of `python -m onednn_ops`."""
