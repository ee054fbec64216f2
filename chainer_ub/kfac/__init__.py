"""Kronecker-factored approximate curvature: what is measured, how it is solved, and by whom."""
