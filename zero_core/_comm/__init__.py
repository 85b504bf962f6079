"""Collectives, and how the ranks agree on each before they launch it. It does not know what a tensor means."""
