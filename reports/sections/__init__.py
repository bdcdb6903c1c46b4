"""The parts of a report as plain data: sentences, tables and charts, before they take any file's form."""
