"""Turns a plan into a program, keeps it, and runs it through the C ABI."""
