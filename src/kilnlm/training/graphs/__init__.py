"""Compiled and captured graphs, for the shapes that a run keeps."""
