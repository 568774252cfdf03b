"""Expert parallelism: where the weights lie, and how tokens reach them."""
