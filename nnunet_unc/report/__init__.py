"""Figures and pages. Nothing is computed here."""
