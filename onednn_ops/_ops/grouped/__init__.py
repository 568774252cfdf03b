"""grouped_gemm and grouped_mm."""
