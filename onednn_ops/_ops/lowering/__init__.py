"""Turns tensors of any rank and layout into the matrices that problems take."""
