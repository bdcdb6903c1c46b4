"""Optimisers. They know a loss and a budget, and nothing of retrievers."""
