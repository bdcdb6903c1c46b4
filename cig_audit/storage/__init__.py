"""The run store, and the files beside it."""
