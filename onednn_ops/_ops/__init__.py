"""The operators. Importing one registers it under torch.ops.onednn_ops."""
