"""Errors, logging, and every private torch API that the core uses. tests/base checks each of those."""
