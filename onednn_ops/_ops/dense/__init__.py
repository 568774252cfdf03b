"""gemm, linear and inner_product."""
