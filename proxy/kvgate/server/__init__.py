"""Puts a coordinator and its workers together, as one process or several."""
