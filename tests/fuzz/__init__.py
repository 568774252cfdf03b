"""Random calls of every operator against float64, and damaged checkpoints. A seed fixes a case."""
