"""What the records add up to. Nothing here is worded or drawn."""
