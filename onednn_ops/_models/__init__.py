"""What works on whole models: optimize, save and load."""
