"""The tuned CPU path. It works on NumPy arrays and never imports torch."""
