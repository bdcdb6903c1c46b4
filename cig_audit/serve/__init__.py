"""Answers requests with the retriever that a run certified."""
