"""Pictures, galleries, tables, queries and benchmarks, read as users save them."""
