"""The drivers of the commands. They alone read the user's files and write results."""
